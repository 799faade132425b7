"""One cached volume: a folder with its voxels in RAS order and what is known of them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import blosc2
import numpy as np

from lowmem.atomic import write_json
from lowmem.cache.keys import digest
from lowmem.errors import LowmemError
from lowmem.volumes.geometry import Box, Geometry, slices

RECORD = "entry.json"
VOXELS = "voxels.b2nd"
POINTS = "points.npz"


@dataclass(frozen=True)
class Entry:
    """Holds no voxels and no open file, so a data set of any size can be a list of these."""

    folder: Path
    source: Path  # the file that was asked for, which messages name
    geometry: Geometry  # in RAS order
    slope: float
    intercept: float
    voxel_counts: dict[int, int]  # of a label: by non-zero value

    @classmethod
    def load(cls, folder: Path, source: Path | None = None) -> "Entry":
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        return cls(
            folder,
            source or Path(record["source"]),
            Geometry(tuple(record["shape"]), np.array(record["voxel_to_world"])),
            record["slope"],
            record["intercept"],
            {int(value): count for value, count in record["voxel_counts"].items()},
        )

    @property
    def disk_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.iterdir())

    def read(self, box: Box) -> np.ndarray:
        """Stored values, before slope and intercept. Only the 32³ blocks that `box` touches are decoded."""
        try:
            # A handle has one decoding context, so threads cannot share it; opening one is cheap.
            return blosc2.open(str(self.folder / VOXELS), mode="r", dparams=blosc2.DParams(nthreads=1))[slices(box)]
        except (RuntimeError, OSError) as error:
            raise LowmemError(
                f"The cached copy of {self.source} is damaged or gone ({error}). Run 'lowmem cache clear' and retry."
            ) from error

    def points(self, value: int) -> np.ndarray:
        """Of a label: an (N, 3) uniform sample of the voxels that hold `value`."""
        with np.load(self.folder / POINTS) as archive:
            return archive[str(value)]

    def remember(self, question: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, kept on disk as JSON. `question` must name everything else that shapes the answer."""
        path = self.folder / f"answer-{digest(question)}.json"
        try:
            return json.loads(path.read_text(encoding="utf-8"))["answer"]
        except (FileNotFoundError, ValueError):
            answer = compute()
        if self.folder.is_dir():  # unless the cache was cleared meanwhile
            write_json(path, {"question": question, "answer": answer})
        return answer
