"""From the values in a label file to a model's classes, by name."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from lowmem.errors import LowmemError
from lowmem.utils.label_names import name_key
from lowmem.volumes.volume import Part, Volume

# Slicer's own helper segments, which a .seg.nrrd keeps.
_NO_ANATOMY = ("background", "background_scribbles", "foreground_scribbles")
# A file with this many unknown values, in which most neighbours differ, is a picture.
_MANY_VALUES, _ROUGH = 16, 0.5
_CLASSES = 256  # of uint8


@dataclass(frozen=True)
class Census:
    """What a label file holds. A *code* stands for all that one voxel holds: a value, or one in several channels."""

    voxel_counts: Mapping[int, int]  # by non-zero code
    parts: Mapping[int, tuple[Part, ...]]  # of each code; empty for one channel, where a code is the value
    roughness: float  # the share of labelled voxels that differ from the next one

    def parts_of(self, code: int) -> tuple[Part, ...]:
        return self.parts.get(code, ((0, code),))

    def part_sizes(self) -> Counter[Part]:
        sizes: Counter[Part] = Counter()
        for code, count in self.voxel_counts.items():
            sizes.update(dict.fromkeys(self.parts_of(code), count))
        return sizes


def class_named(name: str, labels: Iterable[str]) -> int:
    """The place of `name` in `labels`, from 1, or else 0. `LeftKidney` is `left_kidney` too, if nothing else is."""
    key, keys = name_key(name), [name_key(label) for label in labels]
    if key in keys:
        return keys.index(key) + 1
    alike = [number for number, each in enumerate(keys, start=1) if each.replace("_", "") == key.replace("_", "")]
    return alike[0] if len(alike) == 1 else 0


def is_anatomy(name: str) -> bool:
    return name_key(name) not in _NO_ANATOMY


def listing(items: Collection[str], most: int = 12) -> str:
    return ", ".join(list(items)[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def value_listing(names: Mapping[int, str]) -> str:
    return listing([f"{name}: {value}" for value, name in names.items()])


def classes_by_code(
    label: Volume, census: Census, submitted: Mapping[int, str], declared: Mapping[str, int], takes_any: bool = False
) -> tuple[dict[int, int], list[str]]:
    """A class, counted from 1 in `declared` order, for each code that has one; and what the user should be told.

    Whatever the model has no class for is background. Where segments overlap, the smallest one gets the voxel,
    so that a lesion is not lost in its organ, whatever their order. For a model that `takes_any` object, the other
    segments get the classes after the declared ones.
    """
    sizes = census.part_sizes()
    names = _names(label, census, submitted, declared)
    class_of = {part: number for part in sizes if part in names and (number := class_named(names[part], declared))}
    others = [part for part in sorted(sizes) if part not in class_of and is_anatomy(names.get(part, ""))]
    if takes_any and not _is_picture(census, others):
        class_of |= dict(zip(others, range(len(declared) + 1, _CLASSES), strict=False))
        names = {part: str(part[1]) for part in others if part in class_of} | names
    unknown = {part: names.get(part) for part in others if part not in class_of}
    notes = [_about_unknown(label, census, unknown, declared, bool(class_of))] if unknown else []

    classes: dict[int, int] = {}
    contested: Counter[str] = Counter()
    for code, count in census.voxel_counts.items():
        claims = sorted((part for part in census.parts_of(code) if part in class_of), key=lambda part: sizes[part])
        if claims:
            classes[code] = class_of[claims[0]]
            losers = (part for part in claims if class_of[part] != classes[code])
            contested.update({f"{names[claims[0]]} over {names[part]}": count for part in losers})
    if contested:
        pairs = listing([f"{pair} in {count:,} voxels" for pair, count in contested.most_common()])
        notes.append(f"Segments overlap in {label.path}, and the smaller one wins: {pairs}.")
    return classes, notes


def _is_picture(census: Census, unknown: Collection[object]) -> bool:
    return len(unknown) >= _MANY_VALUES and census.roughness > _ROUGH


def _about_unknown(
    label: Volume, census: Census, unknown: Mapping[Part, str | None], declared: Mapping[str, int], any_known: bool
) -> str:
    """`unknown` has the names of the parts that have one."""
    is_picture = _is_picture(census, unknown)
    values = [str(value) if name is None else f"{value} ({name})" for (_, value), name in unknown.items()]
    found = f"{label.path} holds the value{'s' * (len(values) > 1)} {listing(values, 12 if is_picture else 256)}"
    if is_picture:
        raise LowmemError(f"{found}, which change from voxel to voxel. It looks like a scan, not like a label.")
    names = list(dict.fromkeys(name for name in unknown.values() if name))
    if any_known:
        advice = " To have a segment learnt, rename it to one of the model's labels." * any(map(is_unnamed, names))
        return f"{found}, for which the model has no label. Those voxels count as background.{advice}"
    if names:  # they come before any value, so stating values would change nothing
        advice = (
            "Segments go by name: rename them to the model's labels in Slicer, and Submit or save the label again. "
            f"Or give the model their names: labels={json.dumps(names, ensure_ascii=False)}"
        )
    else:
        stated = {name: value for name, (_, value) in zip(declared, unknown, strict=False)}
        advice = f"State what the file's values mean, as in labels={json.dumps(stated, ensure_ascii=False)}"
    wanted = value_listing({value: name for name, value in declared.items()})
    raise LowmemError(f"{found}, and none of the model's labels ({wanted}). {advice}")


def is_unnamed(name: str) -> bool:
    """Whether it is the name that Slicer gives a new segment."""
    return bool(re.fullmatch(r"segment_\d+", name_key(name)))


def _names(label: Volume, census: Census, submitted: Mapping[int, str], declared: Mapping[str, int]) -> dict[Part, str]:
    """The file's own names come first, then those that came with a Submit, then the model's."""
    if label.segment_names:
        return dict(label.segment_names)
    parts = census.part_sizes()
    by_value = submitted or {value: name for name, value in declared.items()}
    values, used_channels = {value for _, value in parts}, {channel for channel, _ in parts}
    are_masks = values <= {1, 255} or len(values) == 1 < len(used_channels)
    if label.channels == 1 or not are_masks:
        if label.channels > 1 and len(parts) == len(used_channels) and not values <= by_value.keys():
            raise LowmemError(
                f"{label.path} has a value for each channel ({listing([str(value) for _, value in sorted(parts)])}), "
                "and no segment names. Write every channel as 0 and 1, or with the value that 'labels' declares."
            )
        return {part: by_value[part[1]] for part in parts if part[1] in by_value}

    in_order = list(by_value.values())
    is_full = sum(census.voxel_counts.values()) == math.prod(label.geometry.shape)
    first_is_background = is_full or 0 not in used_channels
    if label.channels == len(in_order) + 1 and first_is_background:
        in_order.insert(0, "background")
    elif label.channels != len(in_order) or is_full:
        raise LowmemError(
            f"{label.path} has {label.channels} channels{' that cover every voxel' * is_full}, and no segment names. "
            f"It needs one channel for each of {listing(in_order)}, perhaps after one for the background."
        )
    return {part: in_order[part[0]] for part in parts}
