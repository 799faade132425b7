"""Limit the size of settings, so that a bad one takes no memory. docs/reference/settings.md lists the limits."""

from collections.abc import Mapping
from typing import Any

import yaml

LONGEST_TEXT = 2**20  # bytes of a model file, and characters of a value
MOST_VALUES = 10_000
DEEPEST_NESTING = 32
LARGEST_BATCH = 1024
LONGEST_PATCH_SIDE = 4096  # voxels, also of a crop
MOST_PATCH_VOXELS = 1024**3
WIDEST_SPACING_MM = 1000
MOST_STEPS = 10**9  # for each of max_epochs, steps_per_epoch and val_interval
MOST_STAGES = 100  # of a pipeline
LARGEST_ARGUMENT = 2**16  # of a number that is passed to one of MONAI's networks
MOST_TENSORS = 10_000  # of a network

TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} levels deep"
TOO_MANY = f"it holds more than {MOST_VALUES:,} values"
TOO_LONG = f"it is longer than {LONGEST_TEXT:,} characters"


def check_extent(value: Any) -> None:
    """Raise ValueError for a value, or a YAML node, that would be past the limits if its aliases were written out."""
    values = characters = 0
    waiting: list[tuple[Any, tuple[int, ...]]] = [(value, ())]
    while waiting:
        item, parents = waiting.pop()
        item = item.value if isinstance(item, yaml.ScalarNode) else item
        characters += len(item) if isinstance(item, str | bytes) else 0
        if parts := _parts(item):
            if id(item) in parents:
                raise ValueError("an alias refers to a value that it is part of")
            if len(parents) >= DEEPEST_NESTING:
                raise ValueError(TOO_DEEP)
            values += len(parts)
            waiting += [(part, (*parents, id(item))) for part in parts[: MOST_VALUES + 1]]
        if values > MOST_VALUES or characters > LONGEST_TEXT:
            raise ValueError(f"{TOO_MANY if values > MOST_VALUES else TOO_LONG}, counting each use of an alias")


def _parts(item: Any) -> list[Any]:
    """List the keys and values one level down in a container, or in the YAML node of one."""
    if isinstance(item, yaml.MappingNode):
        return [node for pair in item.value for node in pair]
    if isinstance(item, Mapping):
        return [*item.keys(), *item.values()]
    item = item.value if isinstance(item, yaml.SequenceNode) else item
    return list(item) if isinstance(item, list | tuple | set) else []
