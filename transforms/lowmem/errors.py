"""The one exception that callers are meant to catch, and the kinds of it that we answer ourselves."""


class LowmemError(Exception):
    """A fault that the user can mend. The message names the file or setting, and what would work."""


class NotFiniteError(LowmemError):
    """NaN or infinity, which may be the fault of reduced precision."""


class OutOfRoomError(LowmemError):
    """The card is full, and there is no step down left."""


class DiskError(LowmemError, OSError):
    """Something cannot be written. That is no fault of the scan or the weights at hand."""


class TooLargeError(DiskError):
    """One scan has no room, even if nothing else were cached."""
