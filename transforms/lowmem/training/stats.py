"""The state of a training run, in a file that a server in another process can poll."""

import json
import time
from pathlib import Path
from typing import Any

from lowmem.atomic import write_json
from lowmem.models.model import Model

FORMAT = 1


def _path(model: Model) -> Path:
    return model.run_dir / "train_stats.json"


def read_stats(model: Model) -> dict[str, Any]:
    try:
        return json.loads(_path(model).read_bytes())
    except (OSError, ValueError):
        return {}


class Stats:
    """Starts afresh. Slicer needs `epoch` and a non-zero `total_epochs`, and cannot take a null."""

    def __init__(self, model: Model, total_epochs: int) -> None:
        self._path = _path(model)
        self._values: dict[str, Any] = {}
        self.update(format=FORMAT, stage="starting", start_ts=time.time(), epoch=0, total_epochs=total_epochs)

    def update(self, **values: Any) -> None:
        self._values |= {name: value for name, value in values.items() if value is not None}
        write_json(self._path, self._values)
