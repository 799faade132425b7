"""Say what a model's mask would mean as a label, and name its values as a Submit does."""

from collections.abc import Collection, Mapping
from typing import Any

from lowmem.inference.decoding import labels_overlap
from lowmem.review.mask import ShownMask
from lowmem.settings.schema import RunSettings
from lowmem.utils.text import list_text
from lowmem.volumes.aliases import label_for
from lowmem.volumes.labels import class_named
from lowmem.volumes.volume import Volume

_MOST_NAMED = 8


def label_info(file: Volume, names: Mapping[int, str]) -> list[dict[str, Any]]:
    """List a mask's structures as Slicer does, where a place in the list is a value. The background fills any gap.

    Names in the file itself come before the `names` by value, and Train then goes by those.
    """
    if file.segment_names:
        names = dict(enumerate(file.segment_names.values(), start=1))
    return [{"name": names.get(value, "background"), "idx": value} for value in range(1, max(names, default=0) + 1)]


def is_flattened(mask: ShownMask, file: Volume, maker: RunSettings) -> bool:
    """Tell whether a model whose labels may overlap has written them over each other, as a server's batch does."""
    return labels_overlap(maker) and not file.segment_names and len(mask.found) > 1


def doubts(mask: ShownMask, maker: RunSettings, learners: Mapping[str, RunSettings]) -> list[str]:
    """Return what the user must agree to before other models learn from a mask. Each model comes as its settings."""
    found = [] if mask.found else ["The mask is empty, so Train will learn that this scan has none of its structures."]
    for name, settings in learners.items():
        if settings.is_class_agnostic:  # It learns only the objects that are there.
            continue
        if missing := _not_among(settings.labels, mask.names, settings):
            found.append(
                f"The mask does not cover these labels of {name}: {list_text(missing, _MOST_NAMED)}. "
                f"If you train {name}, it will learn that they are absent from this scan."
            )
        if len(settings.labels) - len(_not_among(settings.labels, mask.found, settings)) < 2:
            continue
        if mask.truth.beneath and settings.activation == "softmax":
            found.append(f"Structures overlap in the mask. Where they do, {name} will learn only the smaller one.")
        elif labels_overlap(settings) and not labels_overlap(maker):
            found.append(f"The mask has one label in each voxel, so {name} will learn that its labels do not overlap.")
    return found


def _not_among(labels: Collection[str], names: Collection[str], settings: RunSettings) -> list[str]:
    covered = {class_named(label_for(name, labels, settings.aliases), labels) for name in names}
    return [label for number, label in enumerate(labels, start=1) if number not in covered]
