"""Resize the whole scan, or a crop around clicks, to one window, with the sizes and rounding of the stock app."""

from dataclasses import dataclass

import numpy as np
import torch

from lowmem.cache.entry import Entry
from lowmem.cache.memo import Memo
from lowmem.devices.placement import CPU
from lowmem.preprocessing.grid import ModelGrid
from lowmem.preprocessing.model_input import ModelInput
from lowmem.preprocessing.orientation import Reoriented
from lowmem.preprocessing.resample import read_nearest
from lowmem.preprocessing.separable import apply_taps, area_taps
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box, Size, slices, tiles, whole

READ_AT_ONCE = (128, 128, 128)  # These are voxels of the model's grid, give or take those of one resized voxel.


@dataclass(frozen=True)
class Resized:
    """This is a view of `crop` of the model's grid, resized to `shape` by area."""

    image: ModelInput
    crop: Box
    shape: Size
    # The stock app scales a voxel's index by the ratio of the grids' sizes, which is off by up to a slice. It places
    # a vertebra only at 1 mm, where that is exact, so there is nothing to agree with at other spacings.
    is_exact: bool = False

    @classmethod
    def of(cls, image: ModelInput, settings: ModelSettings) -> "Resized":
        return cls(image, whole(image.grid.shape), settings.roi_size)

    @classmethod
    def around(
        cls, voxels: np.ndarray, image: ModelInput, settings: ModelSettings, margin: int, is_exact: bool
    ) -> "Resized":
        """Centre the setting `crop` on (N, 3) scan voxels, or take their bounds and `margin` if it is too small."""
        shape, sides = np.array(image.grid.shape), np.array(settings.crop)
        places = _on_grid(voxels, image.grid, is_exact)
        margins = margin * (sides != 1)
        starts, stops = np.maximum(places.min(axis=0) - margins, 0), np.minimum(places.max(axis=0) + margins + 1, shape)
        if ((stops - starts < sides) | (sides <= 1)).all():
            starts = np.maximum((starts + stops) // 2 - sides // 2, 0) * (sides > 0)
            stops = np.where(sides, np.minimum(starts + sides, shape), shape)
        return cls(image, tuple(map(range, starts.tolist(), stops.tolist())), settings.roi_size, is_exact)

    @property
    def spacing_mm(self) -> tuple[float, ...]:
        return tuple((self.image.spacing_mm / self._zooms).tolist())

    @property
    def _zooms(self) -> np.ndarray:
        return np.divide(self.shape, [len(span) for span in self.crop])

    def place(self, voxels: np.ndarray) -> np.ndarray:
        """Map (N, 3) voxels of the scan to the window's."""
        in_crop = _on_grid(voxels, self.image.grid, self.is_exact) - [span.start for span in self.crop]
        return np.floor(in_crop * self._zooms).astype(int)

    def read(self, device: torch.device = CPU) -> torch.Tensor:
        """Return the (C, *shape) image. A whole scan's is cached, since every click and step would read all of it."""
        if self.crop != whole(self.image.grid.shape):
            return self._resized(device)
        memo, key = Memo(self.image.scan, "resized"), f"{self._key} {self.image.intensities}"
        return torch.from_numpy(memo.load_or_compute(key, lambda: self._resized(device).cpu().numpy())).to(device)

    def read_label(self, label: Entry) -> np.ndarray:
        """Return the label's stored value at the centre of each voxel."""
        grid = self.image.grid
        centres = (
            along[span.start + ((np.arange(size) + 0.5) / zoom).astype(int)]
            for along, span, size, zoom in zip(grid.model_to_scan, self.crop, self.shape, self._zooms, strict=True)
        )
        own = ModelGrid(grid.scan_shape, self.shape, grid.steps / self._zooms, grid.origin, tuple(centres))

        def read() -> np.ndarray:
            return read_nearest(Reoriented(label, self.image.orientation), own, whole(self.shape))

        return Memo(label, "resized").load_or_compute(self._key, read) if self.crop == whole(grid.shape) else read()

    @property
    def _key(self) -> str:
        image = self.image
        return f"{self.shape} from {image.spacing_mm} mm along {image.orientation.axes} of {image.grid.shape}"

    def _resized(self, device: torch.device) -> torch.Tensor:
        taps = list(map(area_taps, self.crop, self.shape))
        window = torch.empty((len(self.image.intensities), *self.shape), device=device)
        for tile in tiles(self.shape, np.maximum(self._zooms * READ_AT_ONCE, 1).astype(int).tolist()):
            parts = [along.part(span) for along, span in zip(taps, tile, strict=True)]
            for number, voxels in enumerate(self.image.read(tuple(along.needed for along in parts), device)):
                window[number][slices(tile)] = apply_taps(voxels, parts)
        return window


def _on_grid(voxels: np.ndarray, grid: ModelGrid, is_exact: bool) -> np.ndarray:
    return grid.nearest_to(voxels) if is_exact else (voxels * np.divide(grid.shape, grid.scan_shape)).astype(int)
