"""Define the one exception that callers are meant to catch, and the kinds of it that the package handles itself."""


class LowmemError(Exception):
    """The user can fix this fault. The message names the file or setting, and what would work."""


class NotFiniteError(LowmemError):
    """A network gave NaN or infinity, which reduced precision may have caused."""


class BackendError(LowmemError):
    """The CPU's back end has failed, or its output is not torch's."""


class OutOfGpuMemoryError(LowmemError):
    """The GPU is full, and no fallback is left."""


class DiskError(LowmemError, OSError):
    """Something cannot be written. That is not the fault of the scan or the weights at hand."""


class TooLargeError(DiskError):
    """One scan would not fit in the cache even if nothing else were cached."""
