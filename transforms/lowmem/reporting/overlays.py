"""Draw masks over three planes through a scan. Only the planes are ever held in memory."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from lowmem.cache.entry import Entry
from lowmem.postprocessing.summary import Thumbnail
from lowmem.utils.colours import class_colour
from lowmem.volumes.geometry import Box, Geometry, tiles

Views = Sequence[np.ndarray]
_SIDE = 320  # the scan's longest side, in pixels
_TILE = 256
# The plane across each RAS axis has a name, a side of the patient at its left, and a side at its top.
VIEWS = {2: ("axial", "R", "A"), 1: ("coronal", "R", "S"), 0: ("sagittal", "A", "S")}
_LINE, _LEGEND_WIDTH = 18, 240
_MOST_IN_LEGEND = 32
_NEIGHBOURS = ndimage.generate_binary_structure(2, 1)


def central_voxel(points: np.ndarray) -> np.ndarray:
    """Return the one of these (N, 3) voxels that is nearest to their centre, which may lie outside a bent organ."""
    return points[np.square(points - points.mean(axis=0)).sum(axis=1).argmin()]


class Planes:
    """This collects the pixels of three planes through the voxel `point`, from blocks of a volume in RAS order."""

    def __init__(self, geometry: Geometry, point: np.ndarray) -> None:
        sides_mm = geometry.spacing_mm * geometry.shape
        counts = np.maximum(np.rint(_SIDE * sides_mm / sides_mm.max()), 1).astype(int)
        voxels = [((np.arange(n) + 0.5) * size / n).astype(int) for n, size in zip(counts, geometry.shape, strict=True)]
        self._voxels = {view: [*voxels[:view], np.array([point[view]]), *voxels[view + 1 :]] for view in VIEWS}
        self._pixels = {view: np.zeros([len(each) for each in along]) for view, along in self._voxels.items()}

    @classmethod
    def read(cls, entry: Entry | Thumbnail, point: np.ndarray) -> "Planes":
        """Read the planes from the stored values of the entry's first channel."""
        planes, shape = cls(entry.geometry, point), entry.geometry.shape
        for view in VIEWS:
            for tile in tiles([1 if axis == view else size for axis, size in enumerate(shape)], [_TILE] * 3):
                box = (*tile[:view], range(point[view], point[view] + 1), *tile[view + 1 :])
                planes.add(box, entry.read(box))
        return planes

    def add(self, box: Box, values: np.ndarray) -> None:
        """Fill the pixels that lie in `box` from its (R, A, S) `values`."""
        for view, voxels in self._voxels.items():
            inside = [
                np.flatnonzero((at >= span.start) & (at < span.stop)) for at, span in zip(voxels, box, strict=True)
            ]
            places = [at[pixels] - span.start for at, pixels, span in zip(voxels, inside, box, strict=True)]
            self._pixels[view][np.ix_(*inside)] = values[np.ix_(*places)]

    def views(self, dtype: type = int) -> Views:
        """Return three (rows, columns) images as radiologists view them, with the patient's right on the left."""
        return [pixels.squeeze(view)[::-1, ::-1].T.astype(dtype) for view, pixels in self._pixels.items()]


def draw(scan: Entry, point: np.ndarray, names: Sequence[str], filled: Views, outlined: Views = ()) -> bytes:
    """Return a PNG of `scan` through `point`. `filled` and `outlined` hold classes, which `names` name from 1."""
    return with_legend(draw_planes(scan, point, filled, outlined), labels_in([*filled, *outlined], names))


def draw_planes(scan: Entry, point: np.ndarray, filled: Views, outlined: Views = ()) -> bytes:
    """Return the PNG that `draw` does, without its legend."""
    greys = [view * scan.slope + scan.intercept for view in Planes.read(scan, point).views(float)]
    low, high = np.percentile(np.concatenate([grey.ravel() for grey in greys]), (0.5, 99.5))
    highest = max(int(view.max()) for view in (*filled, *outlined))
    colours = np.array([(0, 0, 0), *map(class_colour, range(1, highest + 1))], float)

    width, top = 3 * (_SIDE + _LINE) + _LINE, 2 * _LINE
    picture = Image.new("RGB", (width, top + max(len(grey) for grey in greys) + _LINE))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for n, (title, left_side, top_side) in enumerate(VIEWS.values()):
        pixels = np.clip((greys[n] - low) / max(high - low, 1e-20), 0, 1)[..., None] * [255, 255, 255]
        pixels += 0.4 * (filled[n] > 0)[..., None] * (colours[filled[n]] - pixels)
        lined = outlined[n] if outlined else filled[n]
        outline = (lined > 0) & (ndimage.morphological_gradient(lined, footprint=_NEIGHBOURS) > 0)
        pixels[outline] = colours[lined[outline]]
        left = _LINE + n * (_SIDE + _LINE) + (_SIDE - pixels.shape[1]) // 2
        picture.paste(Image.fromarray(pixels.astype(np.uint8)), (left, top))
        middle = left + pixels.shape[1] // 2
        pen.text((middle, _LINE // 2), title, font=font, anchor="mm")
        pen.text((middle, top - _LINE // 2), top_side, font=font, anchor="mm")
        pen.text((left - _LINE // 2, top + len(pixels) // 2), left_side, font=font, anchor="mm")
    return _as_png(picture)


def labels_in(views: Views, names: Sequence[str]) -> dict[str, int]:
    """Return the labels that `views` show, each with its class. `names` name the classes from 1."""
    shown = np.unique(np.concatenate([[0], *(view.ravel() for view in views)]))[1:]
    return {names[number - 1]: number for number in shown.tolist()}


def with_legend(png: bytes, class_numbers: Mapping[str, int]) -> bytes:
    """Paint a legend below a picture that will stand alone. A page gives its legend as text instead."""
    planes, shown = Image.open(io.BytesIO(png)), list(class_numbers.items())[:_MOST_IN_LEGEND]
    columns, bottom = planes.width // _LEGEND_WIDTH, planes.height - _LINE // 2
    picture = Image.new("RGB", (planes.width, planes.height + _LINE * math.ceil(len(shown) / columns)))
    picture.paste(planes)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
    for n, (name, number) in enumerate(shown):
        x, y = _LINE + n % columns * _LEGEND_WIDTH, bottom + n // columns * _LINE
        pen.rectangle((x, y + 2, x + 11, y + 13), class_colour(number))
        pen.text((x + _LINE, y), " ".join(name.split())[:32], font=font)
    return _as_png(picture)


def _as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
