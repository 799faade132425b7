"""Let only one process at a time change a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from lowmem.errors import LowmemError
from lowmem.models.model import Model
from lowmem.utils.atomic import remove_abandoned

_WAIT_SECONDS = 0.5  # another process may hold the lock for a moment, only to see whether it is free


@contextmanager
def training_lock(model: Model) -> Iterator[None]:
    """Hold the model's lock while the block runs, or refuse if another process holds it."""
    model.run_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = _lock(model).acquire(timeout=_WAIT_SECONDS)
    except Timeout as error:
        raise already_training_error(model) from error
    with lock:
        # Stop kills the trainer, perhaps in the middle of a write.
        remove_abandoned(model.weights_dir, model.run_dir, model.earlier_dir, *model.runs_dir.glob("*"))
        yield


def is_in_training(model: Model) -> bool:
    """Return True if any process holds the model's lock. The system releases the lock of a killed process."""
    try:
        if model.run_dir.is_dir():
            with _lock(model).acquire(timeout=0):
                pass
    except Timeout:
        return True
    except OSError:  # nobody trains in a folder that cannot be written
        pass
    return False


def already_training_error(model: Model) -> LowmemError:
    return LowmemError(f"Model {model.name!r} is being trained already. Stop that run, or wait for it.")


def _lock(model: Model) -> FileLock:
    return FileLock(model.run_dir / "train.lock")
