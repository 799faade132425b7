"""The one exception that callers are meant to catch."""


class LowmemError(Exception):
    """A fault that the user can mend. The message names the file or setting, and what would work."""
