"""Turn a part of a slice into the image that SAM 2 takes, and its logits back into a mask of that part."""

import io
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from lowmem.inference.sam.window import Window
from lowmem.preprocessing.clicks import Clicks
from lowmem.preprocessing.orientation import Reoriented
from lowmem.volumes.geometry import Box, Geometry, intersection, slices_within, whole

WIDEST_MM = 700.0  # A crop is no wider than the widest scanner's field of view, however long the scan is.


@dataclass(frozen=True)
class View:
    """A view shows the same crop of every slice. Where that reaches beyond the scan, the image is black."""

    scan: Reoriented
    crop: Box  # its rows and columns
    window: Window
    size: int  # the pixels along each side of the image
    resampling: Image.Resampling = Image.Resampling.BICUBIC
    is_jpeg: bool = False  # The stock app passes the slices of a 3D Run through that format.
    is_stock: bool = False  # The stock app puts a click at the corner of its voxel, and not at the centre.

    @cached_property
    def geometry(self) -> Geometry:
        return self.scan.orientation.geometry(self.scan.entry.geometry)

    @property
    def shown(self) -> Box:
        """Return the rows and columns of the scan that the crop holds."""
        return intersection(whole(self.geometry.shape[1:]), self.crop)

    @property
    def side_mm(self) -> float:
        return float(max(self.geometry.spacing_mm[1:] * [len(span) for span in self.crop]))

    @property
    def key(self) -> str:
        """Return a text that changes with anything that changes the images."""
        return f"{self.scan.orientation.axes} {self.crop} {self.window} {self.size} {self.resampling} {self.is_jpeg}"

    def around(self, centre: np.ndarray, side_mm: float) -> "View":
        """Return a view that is square in mm, as near to `centre` as the scan allows, and no larger than it needs."""
        shape, spacing = np.array(self.geometry.shape[1:]), self.geometry.spacing_mm[1:]
        sides = np.ceil(min(side_mm, max(shape * spacing)) / spacing - 1e-6).astype(int)
        starts = np.where(sides < shape, np.clip(np.rint(centre - sides / 2), 0, shape - sides), (shape - sides) // 2)
        spans = zip(starts.astype(int).tolist(), sides.tolist(), strict=True)
        return replace(self, crop=tuple(range(start, start + side) for start, side in spans))

    def holds(self, voxels: np.ndarray) -> bool:
        return all(row in self.crop[0] and column in self.crop[1] for _, row, column in voxels.tolist())

    def cuts(self, mask: np.ndarray) -> bool:
        """Return whether a mask of the shown part reaches an edge beyond which the slice goes on."""
        return any(
            mask.take(edge, axis).any()
            for axis, (span, size) in enumerate(zip(self.shown, self.geometry.shape[1:], strict=True))
            for edge, goes_on in ((0, span.start > 0), (-1, span.stop < size))
            if goes_on
        )

    def image(self, index: int) -> torch.Tensor:
        """Return the uint8 image of the slice `index`."""
        values = self.scan.read((range(index, index + 1), *self.shown))[0].astype(np.float32)
        (low, high), grey = self.window, np.zeros([len(span) for span in self.crop], np.uint8)
        levels = (values * self.scan.slope + self.scan.intercept - low) * (255 / (high - low))
        grey[slices_within(self.shown, self.crop)] = levels.clip(0, 255)
        image = Image.fromarray(grey)
        if self.is_jpeg:
            image.save(file := io.BytesIO(), "JPEG")
            image = Image.open(file)
        return torch.from_numpy(np.array(image.resize((self.size, self.size), self.resampling)))

    def points(self, clicks: Clicks, box: Box | None) -> torch.Tensor:
        """Return the points that `Sam.decode` takes, without the clicks that lie outside the crop."""
        clicks = clicks[np.array([self.holds(voxel[None]) for voxel in clicks.voxels], bool)]
        corners = [[box[1].start, box[2].start], [box[1].stop, box[2].stop]] if box else np.zeros((0, 2))
        places = np.concatenate([corners, clicks.voxels[:, 1:] + (0 if self.is_stock else 0.5)])
        places = (places - [span.start for span in self.crop]) * self.size / [len(span) for span in self.crop]
        kinds = [*([2, 3] if box else []), *clicks.classes.tolist()]
        return torch.from_numpy(np.column_stack([places[:, ::-1], kinds]).astype(np.float32))

    def mask(self, logits: torch.Tensor) -> np.ndarray:
        """Return the mask of the shown part."""
        resized = functional.interpolate(logits[None, None], [len(span) for span in self.crop], mode="bilinear")
        return (resized[0, 0] > 0).numpy()[slices_within(self.shown, self.crop)]
