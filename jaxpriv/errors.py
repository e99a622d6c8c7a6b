"""The errors that users see, each with the exit status that commands give it."""

NOT_PASSED, BAD_INPUT, PASSING_FAULT, RECURRING_FAULT, FAULT_OF_OURS = 1, 2, 3, 4, 70


class JaxprivError(ValueError):
    """Bad input or a run that cannot go on. The message names the cause."""

    exit_status = BAD_INPUT


class LimitNotMetError(JaxprivError):
    """A limit on the leak is exceeded, or not shown to be met."""

    exit_status = NOT_PASSED


class TransientError(JaxprivError):
    """A fault that will pass, such as a dead host or a bucket's outage. Try again."""

    exit_status = PASSING_FAULT


class DeviceMemoryError(JaxprivError):
    """A device ran out of memory, as it will again with the same settings."""

    exit_status = RECURRING_FAULT
