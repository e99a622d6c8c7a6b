"""The one error that users see."""


class JaxprivError(ValueError):
    """Bad input or a run that cannot go on. The message names the cause; commands exit with 2."""
