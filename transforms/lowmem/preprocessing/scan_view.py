"""View the voxels that are resampled for a model: the scan's own, or what is left after cropping and zooming."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.orientation import Orientation
from lowmem.preprocessing.zoom import Zoomed
from lowmem.settings.schema import ModelSettings
from lowmem.utils.progress import with_progress
from lowmem.volumes.geometry import Box, Geometry, Size, box_within, intersection, tiles, whole

TILE = (96, 96, 96)  # A pass over a whole scan takes these tiles on the CPU.


@dataclass(frozen=True)
class ScanView:
    """A view shows `ras_box` with the model's order of axes, and counts its voxels from its own corner."""

    scan: Entry
    scan_orientation: Orientation
    ras_box: Box  # It lies on the zoomed grid if there is one, and else on the scan's.
    zoomed: Zoomed | None = None

    @classmethod
    def plain(cls, scan: Entry) -> "ScanView":
        """View the whole scan as it is cached."""
        return cls(scan, Orientation(scan.geometry.shape), whole(scan.geometry.shape))

    @classmethod
    def of(cls, scan: Entry, settings: ModelSettings, crop: Box | None = None) -> "ScanView":
        """Cut the scan to `crop`, which is in RAS order, zoom it, and cut it to the foreground that the model wants."""
        assert scan.file, "only a scan that was found by its file has the file's axes"
        view, is_nnunet = cls.plain(scan), settings.resampling == "nnunet"
        if is_nnunet and (crop or any(settings.zoom)):
            zoomed = Zoomed.of(scan, settings.zoom, crop)
            view = replace(view, ras_box=whole(zoomed.shape), zoomed=zoomed)
        elif crop:
            view = replace(view, ras_box=crop)
        if is_nnunet or settings.crop_above is not None:
            view = view._cut_to_foreground(settings.crop_above, settings.crop_margin)
        return replace(view, scan_orientation=Orientation.of(scan.file, settings.axes))

    @property
    def orientation(self) -> Orientation:
        """This maps between the view's voxels and the same voxels in RAS order."""
        return replace(self.scan_orientation, ras_shape=tuple(map(len, self.ras_box)))

    @property
    def shape(self) -> Size:
        return tuple(len(self.ras_box[axis]) for axis, _ in self.scan_orientation.axes)

    @property
    def is_whole_scan(self) -> bool:
        return not self.zoomed and self.ras_box == whole(self.scan.geometry.shape)

    @property
    def key(self) -> str:
        """This names the view among all those of its scan."""
        return f"{self.ras_box} along {self.scan_orientation.axes} of {self.zoomed.key if self.zoomed else 'the scan'}"

    @property
    def slope(self) -> float:
        return (self.zoomed or self.scan).slope

    @property
    def intercept(self) -> float:
        return (self.zoomed or self.scan).intercept

    @property
    def geometry(self) -> Geometry:
        scan = self.scan_orientation.geometry(self.scan.geometry)
        return scan if self.is_whole_scan else Geometry(self.shape, scan.voxel_to_world @ self._view_to_scan())

    def read(self, box: Box, channel: int = 0) -> np.ndarray:
        """Return the stored values in `box`, before slope and intercept."""
        return self.read_from(self.zoomed or self.scan, box, channel)

    def read_from(self, volume: Entry | Zoomed, box: Box, channel: int = 0) -> np.ndarray:
        """Read `box` from a `volume` that lies on the grid from which this view is cut."""
        orientation = self.orientation
        return orientation.from_ras(volume.read(box_within(orientation.box_to_ras(box), self.ras_box), channel))

    def values(self, box: Box, channel: int) -> np.ndarray:
        """Return the float32 values in `box`."""
        values = self.read(box, channel).astype(np.float32, copy=False)
        if (self.slope, self.intercept) != (1, 0):
            values = values * np.float32(self.slope) + np.float32(self.intercept)
        return values

    def foreground(self, box: Box, above: float | None = None) -> np.ndarray:
        """Tell which voxels have a channel that lies `above` a value or, by default, that is not 0."""
        found = np.zeros([len(span) for span in box], bool)
        for channel in range(self.scan.channels):
            values = self.values(box, channel)
            found |= values != 0 if above is None else values > above
        return found

    def tiles(self, purpose: str) -> Iterator[Box]:
        """Yield the boxes of a pass over the view, and report its progress."""
        boxes = list(tiles(self.shape, TILE))
        return with_progress(boxes, len(boxes), f"{purpose} of {self.scan.source.name}")

    def on_scan(self, grid: ModelGrid) -> ModelGrid:
        """Turn a grid's coordinates on this view into coordinates on the whole scan."""
        if self.is_whole_scan:
            return grid
        matrix, shape = self._view_to_scan(), self.scan_orientation.geometry(self.scan.geometry).shape
        steps, origin = np.diag(matrix)[:3], matrix[:3, 3]
        along = zip(grid.model_to_scan, steps, origin, shape, strict=True)
        positions = tuple(np.clip(start + own * step, 0, size - 1) for own, step, start, size in along)
        return ModelGrid(shape, grid.shape, grid.steps * steps, origin + grid.origin * steps, positions)

    def nearest_voxels(self) -> tuple[Box, tuple[np.ndarray, ...]]:
        """Return the scan's box that takes labels from the view, and the voxels that it takes, all in RAS order."""
        if not self.zoomed:
            return self.ras_box, tuple(np.arange(len(span)) for span in self.ras_box)
        box, sources = [], []
        for axis, span in enumerate(self.ras_box):
            nearest = self.zoomed.nearest_along(axis)
            start, stop = np.searchsorted(nearest, [span.start, span.stop]).tolist()
            box.append(self.zoomed.crop[axis][start:stop])
            sources.append(nearest[start:stop] - span.start)
        return tuple(box), tuple(sources)

    def _view_to_scan(self) -> np.ndarray:
        """Return the 4×4 matrix from the view's voxels to the scan's, both with the model's order of axes."""
        steps, first = np.ones(3), self.orientation.points_to_ras(np.zeros(3)) + [span.start for span in self.ras_box]
        if self.zoomed:
            steps = np.maximum(self.zoomed.steps, 1e-6)  # A single slice has a step of 0, which has no inverse.
            first = first * steps + [span.start for span in self.zoomed.crop]
        matrix = np.diag([*(steps[axis] for axis, _ in self.scan_orientation.axes), 1.0])
        matrix[:3, 3] = self.scan_orientation.points_from_ras(first)
        return matrix

    def _cut_to_foreground(self, above: float | None, margin: int) -> "ScanView":
        """Cut a view that is in RAS order. One without any foreground stays as it is."""
        ends = self.scan.load_or_compute(f"foreground above {above} in {self.key}", lambda: self._bounds(above))
        if not ends:
            return self
        grown = intersection(whole(self.shape), tuple(range(start - margin, stop + margin) for start, stop in ends))
        return replace(self, ras_box=box_within(grown, self.ras_box))

    def _bounds(self, above: float | None) -> list[list[int]]:
        """Find the foreground's start and stop along each axis. In a CT, two opposite corners settle them."""
        starts, stops = np.array(self.shape), np.zeros(3, int)
        last = tuple(range(max(size - side, 0), size) for size, side in zip(self.shape, TILE, strict=True))
        for box in itertools.chain([last], self.tiles("Finding the foreground")):
            if all(starts[axis] <= span.start and span.stop <= stops[axis] for axis, span in enumerate(box)):
                continue
            found = self.foreground(box, above)
            for axis, others in enumerate([(1, 2), (0, 2), (0, 1)] if found.any() else []):
                planes = box[axis].start + np.flatnonzero(found.any(others))
                starts[axis], stops[axis] = min(starts[axis], planes[0]), max(stops[axis], planes[-1] + 1)
        return np.stack([starts, stops], axis=1).tolist() if stops.any() else []
