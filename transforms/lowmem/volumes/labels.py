"""From the values in a label file to a model's classes, by name."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from lowmem.errors import LowmemError

logger = logging.getLogger(__name__)


def name_key(name: str) -> str:
    """What is left of a label's name without its case, and with spaces equal to underscores."""
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def classes_by_value(
    path: Path, present: Collection[int], names_in_file: Mapping[int, str], declared: Mapping[str, int]
) -> dict[int, int]:
    """Map each value that is `present` in a label file to a class, counted from 1 in `declared` order.

    `names_in_file` says what the values mean. Where it is empty, they are the `declared` values.
    Whatever the model has no class for is background, and is reported.
    """
    names = names_in_file or {value: name for name, value in declared.items()}
    class_of = {name_key(name): index for index, name in enumerate(declared, start=1)}
    classes, unknown = {}, []
    for value in sorted(present):
        key = name_key(names.get(value, ""))
        if key in class_of:
            classes[value] = class_of[key]
        elif key != "background":
            unknown.append(f"{value} ({names[value]})" if value in names else str(value))
    if unknown:
        listed = ", ".join(unknown[:12]) + (f" and {len(unknown) - 12} more" if len(unknown) > 12 else "")
        if not classes:
            wanted = ", ".join(f"{name}: {value}" for name, value in declared.items())
            raise LowmemError(
                f"{path} holds the values {listed}, and none of them is among the model's labels ({wanted}). "
                "Rename the segments, or state the file's values in the setting 'labels'."
            )
        logger.warning("%s holds values that the model has no label for; they count as background: %s", path, listed)
    return classes
