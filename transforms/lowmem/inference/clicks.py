"""Turn a caller's clicks, which go by name, into a model's classes and the labels of its mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch

import numpy as np

from lowmem.errors import LowmemError
from lowmem.inference.input_modes import CentreCrops, InputMode, ObjectCrop
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.schema import RunSettings
from lowmem.utils.label_names import name_key
from lowmem.utils.text import list_text
from lowmem.volumes.labels import class_named
from lowmem.volumes.volume import Volume

BACKGROUND = "background"

NamedClicks = dict[str, np.ndarray]  # Each name has (N, 3) voxel indices in RAS order.


def named_clicks(clicks: Mapping[str, Sequence[Sequence[float]]], scan: Volume) -> NamedClicks:
    """Check clicks that are given as `[i, j, k]` voxel indices of the file, and put them in RAS order."""
    named, shape = {}, scan.geometry.shape
    for name, points in clicks.items():
        try:
            voxels = np.rint(np.array(points, float).reshape(len(points), 3))
        except (TypeError, ValueError, OverflowError):
            message = f"The clicks of {name} cannot be {points!r}: give a list of voxel indices, as in [[i, j, k]]."
            raise LowmemError(message) from None
        if not (is_inside := ((voxels >= 0) & (voxels < shape)).all(axis=1)).all():
            raise LowmemError(
                f"The click {list(points[is_inside.argmin()])} of {name} lies outside {scan.path.name}, which has "
                f"{'x'.join(map(str, shape))} voxels. Move or delete it."
            )
        named[name] = Orientation.of(scan.geometry, "file").points_to_ras(voxels.astype(int))
    return named


@dataclass(frozen=True)
class Prompt:
    """A prompt holds the clicks as the network takes them, and the labels that the mask will have."""

    clicks: Clicks
    labels: dict[str, int]  # These are in the mask's order, with their declared values.
    numbers: list[int]  # Each class that the model gives has its label's place in `labels`, from 1, or else 0.

    @property
    def numbered_labels(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.labels, start=1)}


@singledispatch
def make_prompt(mode: InputMode, named: NamedClicks, model: str) -> Prompt:
    """Make the prompt for the model of this name. By default, its mask has all of its labels."""
    if not mode.settings.click_channels and any(map(len, named.values())):
        raise LowmemError(f"Model {model!r} takes no clicks. Train it with the setting clicks=labels.")
    return _with_labels(_joined(named, _classes(named, mode.settings, model)), mode.settings.mask_labels, mode.settings)


@make_prompt.register
def _centres(mode: CentreCrops, named: NamedClicks, model: str) -> Prompt:
    _require_foreground(named, model)
    settings, classes = mode.settings, _classes(named, mode.settings, model)
    clicks = _joined(named, classes)
    labels = {name: settings.labels[name] for name, n in settings.class_numbers.items() if n in classes.values()}
    return _with_labels(clicks[clicks.classes > 0], labels, settings)


@make_prompt.register
def _one_object(mode: ObjectCrop, named: NamedClicks, model: str) -> Prompt:
    _require_foreground(named, model)
    return object_prompt(named, mode.settings, model)


def object_prompt(named: NamedClicks, settings: RunSettings, model: str) -> Prompt:
    """Make the prompt for one object, which has the name of its clicks, or else that of the model's only label."""
    name, *others = _foreground(named) or settings.labels
    if others:
        raise LowmemError(f"Model {model!r} segments one object at a time, not {list_text([name, *others])}.")
    value = [1, *settings.labels.values()][class_named(name, settings.labels)]
    return Prompt(_joined(named, {name: 1}), {name: value}, [0, 1])


def _foreground(named: NamedClicks) -> list[str]:
    return [name for name in named if name_key(name) != BACKGROUND]


def _require_foreground(named: NamedClicks, model: str) -> None:
    if not any(len(named[name]) for name in _foreground(named)):
        raise LowmemError(f"Model {model!r} needs a click inside what it is to segment.")


def _classes(named: NamedClicks, settings: RunSettings, model: str) -> dict[str, int]:
    classes = {name: class_named(name, settings.labels) for name in _foreground(named)}
    if unknown := [name for name, number in classes.items() if len(named[name]) and not number]:
        raise LowmemError(
            f"Model {model!r} has no label {list_text(unknown)}. Click on one of: {list_text(settings.labels, 30)}."
        )
    return classes


def _with_labels(clicks: Clicks, labels: Mapping[str, int], settings: RunSettings) -> Prompt:
    if settings.merged:
        return Prompt(
            clicks, {settings.merged: 1}, [0, *(int(name in settings.mask_labels) for name in settings.labels)]
        )
    places = {name: number for number, name in enumerate(labels, start=1)}
    return Prompt(clicks, dict(labels), [0, *(places.get(name, 0) for name in settings.labels)])


def _joined(named: NamedClicks, classes: Mapping[str, int]) -> Clicks:
    parts = (Clicks(np.full(len(voxels), classes.get(name, 0)), voxels) for name, voxels in named.items())
    return sum(parts, NO_CLICKS)
