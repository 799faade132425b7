"""Sort a request's clicks and box by slice, in the plane in which SAM 2 is to see the scan."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowmem.errors import LowmemError
from lowmem.inference.clicks import Prompt, object_prompt
from lowmem.inference.request import Request
from lowmem.models.sam import SamModel
from lowmem.preprocessing.clicks import Clicks
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.sam import STOCK
from lowmem.settings.schema import Settings
from lowmem.volumes.geometry import Box, Geometry

MOST_CLICKS = 1000
_PLANES = ("sagittal", "coronal", "axial")  # Each lies across the RAS axis of its place.
# The slices, their rows and their columns run in these directions, so that they look as they do on a screen.
_AS_DISPLAYED = ("rip", "ail", "spl")
_THICK = 1.5  # Slices that are this much coarser than their pixels look blurred in any other plane.


@dataclass(frozen=True)
class SlicePrompts:
    """These clicks and this box are in the order of `orientation`: the slice, the row and the column."""

    orientation: Orientation
    clicks: Clicks  # The class of a click is 1 inside the object, and 0 outside it.
    box: Box | None

    @property
    def inside(self) -> np.ndarray:
        """Return the (N, 3) clicks inside the object, in the order in which they were made."""
        return self.clicks.voxels[self.clicks.classes > 0]

    @property
    def clicked_slices(self) -> list[int]:
        return np.unique(self.clicks.voxels[:, 0]).tolist()

    def slices_for_2d(self) -> list[int]:
        """List the slices that have a click inside the object, or else any click within the box, or else its middle."""
        if len(self.inside) or not self.box:
            return np.unique(self.inside[:, 0]).tolist()
        depth = self.box[0]
        return [index for index in self.clicked_slices if index in depth] or [depth[len(depth) // 2]]

    def clicks_in(self, index: int) -> Clicks:
        return self.clicks[self.clicks.voxels[:, 0] == index]

    def in_file(self, voxels: np.ndarray, file: Geometry) -> list[Any]:
        """Return voxels as the user has given them."""
        return Orientation.of(file, "file").points_from_ras(self.orientation.points_to_ras(voxels)).tolist()

    @property
    def has_depth(self) -> bool:
        """Return whether there is a box that says in which slices the object lies. A flat one does not."""
        return self.box is not None and len(self.box[0]) > 1


def sam_prompt(request: Request, model: SamModel) -> Prompt:
    """Name the object, and refuse a request that does not point to one."""
    prompt = object_prompt(request.clicks, model.run_settings(), model.name)
    if request.box is None and not prompt.clicks.classes.any():
        raise LowmemError(f"Model {model.name!r} needs a click inside what it is to segment, or a box around it.")
    if (count := len(prompt.clicks.classes)) > MOST_CLICKS:
        raise LowmemError(f"Model {model.name!r} takes at most {MOST_CLICKS:,} clicks, not {count:,}. Delete some.")
    return prompt


def slice_prompts(clicks: Clicks, box: Box | None, file: Geometry, settings: Settings, is_3d: bool) -> SlicePrompts:
    """Turn clicks and a box in RAS order into those of the slices."""
    axis = _slice_axis(box, file, settings, is_3d)
    is_as_stored = settings.sam_window == STOCK and axis == file.slab_axis
    orientation = Orientation.of(file, "slices" if is_as_stored else _AS_DISPLAYED[axis])
    if settings.sam_direction == "forward":  # It means the direction in which the file's index rises.
        across = next(each for each in file.ras_axes if each[0] == axis)
        orientation = Orientation(orientation.ras_shape, (across, *orientation.axes[1:]))
    box = box and orientation.box_from_ras(box)
    if box and min(map(len, box[1:])) == 1:
        raise LowmemError(
            f"The box is only a line in the {_PLANES[axis]} plane. Draw it in that plane, or set sam_plane=auto."
        )
    return _agreeing(SlicePrompts(orientation, clicks.at(orientation.points_from_ras(clicks.voxels)), box), file, is_3d)


def _agreeing(prompts: SlicePrompts, file: Geometry, is_3d: bool) -> SlicePrompts:
    """Fit the box to the clicks, or refuse them. Slicer keeps its box, so that may well be another object's."""
    if not (box := prompts.box):
        return prompts
    inside = prompts.inside
    if not is_3d and len(prompts.clicks) and not any(index in box[0] for index in prompts.clicked_slices):
        if not len(inside):
            raise LowmemError("The clicked slice has neither the box nor a click inside the object. Add one of them.")
        return replace(prompts, box=None)
    if is_3d and not prompts.has_depth:  # In other slices, the object may reach beyond a flat box.
        inside = inside[inside[:, 0] == box[0][0]]
    # Slicer rounds its clicks and the corners of its box alike, so a click within the box may lie just beside it.
    starts, lasts = np.array([(span[0], span[-1]) for span in box]).T
    if len(far := inside[((inside < starts - 1) | (inside > lasts + 1)).any(axis=1)]):
        click = prompts.in_file(far[0], file)
        raise LowmemError(f"The click {click} lies outside the box. Enlarge the box, or delete one of the two.")
    held = np.concatenate([[starts, lasts], inside])
    return replace(prompts, box=tuple(map(range, held.min(axis=0).tolist(), (held.max(axis=0) + 1).tolist())))


def _slice_axis(box: Box | None, file: Geometry, settings: Settings, is_3d: bool) -> int:
    """Return the RAS axis across which the slices lie."""
    if settings.sam_plane != "auto":
        return file.slab_axis if settings.sam_plane == "file" else _PLANES.index(settings.sam_plane)
    if flat := [axis for axis, span in enumerate(box or ()) if len(span) == 1]:
        return flat[0]
    if not is_3d or settings.sam_window == STOCK:
        return file.slab_axis
    scan = file.in_ras_order()
    if 1 in scan.shape:
        return scan.shape.index(1)
    return int(scan.spacing_mm.argmax()) if scan.spacing_mm.max() > _THICK * np.median(scan.spacing_mm) else 2
