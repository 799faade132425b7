"""The state of a training run, in a file that a server in another process can poll."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from lowmem.errors import DiskError
from lowmem.models.model import Model
from lowmem.utils.atomic import write_json
from lowmem.utils.process_ids import is_abandoned, this_process

logger = logging.getLogger(__name__)

FORMAT = 1
ENDED = ("done", "failed")


def _path(model: Model) -> Path:
    return model.run_dir / "train_stats.json"


def read_stats(model: Model) -> dict[str, Any]:
    """A trainer that was killed could not say so. Its stage is given as `interrupted`."""
    try:
        stats = dict(json.loads(_path(model).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    owner = stats.pop("process", None)
    if owner and stats.get("stage") not in ENDED and is_abandoned(_path(model), owner):
        stats["stage"] = "interrupted"
    return stats


class Stats:
    """Starts afresh. Slicer needs `epoch` and a non-zero `total_epochs`, and cannot take a null."""

    def __init__(self, model: Model, total_epochs: int, is_written: bool = True) -> None:
        self._path = _path(model) if is_written else None
        self.values: dict[str, Any] = {"format": FORMAT, "process": this_process()}
        self.update(stage="starting", start_ts=time.time(), epoch=0, total_epochs=total_epochs)

    def update(self, **values: Any) -> None:
        self.values |= {name: value for name, value in values.items() if value is not None}
        try:
            if self._path:
                write_json(self._path, self.values)
        except DiskError as error:  # there may be room again by the time that there are weights to save
            logger.warning("%s", error)
