"""A volume on disk, known by its header and read one slab at a time."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
from isal import igzip, isal_zlib

from lowmem.errors import LowmemError
from lowmem.volumes.geometry import Geometry

# What a damaged file raises while it is decoded.
DECODING_ERRORS = cast(tuple[type[Exception], ...], (OSError, EOFError, zlib.error, isal_zlib.error))


def spatial_shape(path: Path, shape: Sequence[int]) -> tuple[int, ...]:
    """The three spatial sizes of a header's shape, which may end in axes of length 1."""
    sizes = tuple(int(n) for n in shape)
    if len(sizes) < 3 or min(sizes) < 1 or any(n != 1 for n in sizes[3:]):
        raise LowmemError(f"{path} has the shape {sizes}. Only 3D volumes with one value per voxel can be read.")
    return sizes[:3]


@dataclass(frozen=True)
class Volume:
    """The header of a file whose voxels follow each other with I fastest and K slowest."""

    path: Path
    geometry: Geometry
    dtype: np.dtype
    stream_start: int  # bytes of the file that precede the (perhaps gzipped) stream
    gzipped: bool
    voxels_start: int = 0  # bytes of the decoded stream that precede the voxels
    slope: float = 1.0
    intercept: float = 0.0
    segment_names: Mapping[int, str] = field(default_factory=dict)  # by voxel value, where the header has them

    def __post_init__(self) -> None:
        if self.dtype.kind not in "iuf":
            raise LowmemError(f"{self.path} holds voxels of type {self.dtype}. Integers or real numbers would work.")
        axes = self.geometry.voxel_to_world
        if not np.isfinite(axes).all() or np.linalg.matrix_rank(axes[:3, :3]) < 3:
            raise LowmemError(
                f"{self.path} has no usable spacing and orientation in its header. Export the scan again."
            )

    def read_slabs(self, thicknesses: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield consecutive (I, J, thickness) arrays of stored values, before slope and intercept.

        The file is decoded once, front to back. Peak memory is one slab beside those the caller keeps.
        """
        columns, rows, _ = self.geometry.shape
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self.path.open("rb"))
                stream.seek(self.stream_start)
                if self.gzipped:
                    stream = stack.enter_context(igzip.open(stream, "rb"))
                stream.read(self.voxels_start)
                for thickness in thicknesses:
                    slab = np.empty((thickness, rows, columns), self.dtype)
                    for plane in slab:
                        if stream.readinto(plane.view(np.uint8).reshape(-1).data) != plane.nbytes:
                            raise EOFError("it ends before its last voxel")
                    yield slab.T
                # A gzip checksum is only compared when the reader passes the end of the member.
                while self.gzipped and stream.read(2**20):
                    pass
        except DECODING_ERRORS as error:
            raise LowmemError(f"{self.path} is damaged ({error}). Copy or export it again.") from error
