"""The errors that users see."""


class JaxprivError(ValueError):
    """Bad input or a run that cannot go on. The message names the cause; commands exit with 2."""


class LimitNotMetError(JaxprivError):
    """A limit on the leak is exceeded, or not shown to be met. Commands exit with 1."""
