"""Define how a check ends, if it does not pass."""


class SkippedError(Exception):
    """The check has no meaning on this machine, for the reason given."""


class FailedError(Exception):
    """The check has found a fault."""
