"""One process at a time changes a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from lowmem.atomic import remove_abandoned
from lowmem.errors import LowmemError
from lowmem.models.model import Model


@contextmanager
def training_lock(model: Model) -> Iterator[None]:
    model.run_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(model.run_dir / "train.lock").acquire(timeout=0)
    except Timeout as error:
        raise LowmemError(f"Model {model.name!r} is being trained already. Stop that run, or wait for it.") from error
    with lock:
        # Stop kills the trainer, perhaps in the middle of a write.
        remove_abandoned(model.weights_dir, model.run_dir, model.earlier_dir, *model.runs_dir.glob("*"))
        yield
