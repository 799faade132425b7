"""Read the setting `labels`, in which each name may come with its value in label files."""

import re
from typing import Any

from lowmem.settings.values import MOST_LABELS
from lowmem.settings.yaml_reader import read_yaml
from lowmem.utils.label_names import name_key

_FORMS = "write [liver, spleen] or {liver: 5, spleen: 1}"
# The = of a threshold or a sum is part of a name, as in `HU>=130` and `Gleason 3+4=7`.
_SIGN, _NUMBER = r"(?:[:：]|(?<![<>!])=)", r"[-+]?\d+(?:\.\d*)?"
_SUM = r"\d\s*\+\s*\d+\s*$"
_NO_VALUE = object()


def read_labels(value: Any) -> dict[str, int]:
    """Return the names in class order, each with the value that it has in label files."""
    if isinstance(value, str):
        value = read_yaml(value) if value.lstrip().startswith(("[", "{")) else list(filter(str.strip, value.split(",")))
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ValueError("give names, as in liver,spleen")

    given = [(_checked_name(name), _int_if_whole(number)) for item in value for name, number in _pairs(item)]
    if any(name_key(name) == "background" and number not in (0, _NO_VALUE) for name, number in given):
        raise ValueError("background is always 0; leave it out")
    pairs = [(name, number) for name, number in given if name_key(name) != "background"]
    if not 1 <= len(pairs) <= MOST_LABELS:
        raise ValueError(f"give from 1 to {MOST_LABELS} labels")
    bare = [name for name, number in pairs if number is _NO_VALUE]
    for place, name in enumerate(bare, start=1):  # As the first label, `1: liver` is a harmless name.
        if (numbered := re.match(rf"(\d{{1,9}})\s*{_SIGN}\s*[^\d\s]", name)) and int(numbered[1]) != place:
            raise ValueError(f"in {name!r} the name must come before its value; {_FORMS}")
    if len(bare) == len(pairs):
        pairs = [(name, place) for place, name in enumerate(bare, start=1)]
    elif bare:
        raise ValueError(f"{bare[0]!r} has no value, but others have. Give each label a value, or none; {_FORMS}")
    if not all(type(number) is int and 0 < number < 2**16 for _, number in pairs):
        raise ValueError("a label's value must be a whole number from 1 to 65535")
    if not len(pairs) == len({name_key(name) for name, _ in pairs}) == len({number for _, number in pairs}):
        raise ValueError("each name and each value may occur only once")
    return dict(pairs)


def _pairs(item: Any) -> list[tuple[Any, Any]]:
    """Split an item into names and values. YAML takes `liver:2` for one name. A name that has a value stays whole."""
    if isinstance(item, dict):
        return [pair for name, number in item.items() for pair in _pairs(name if number is None else (name, number))]
    if isinstance(item, tuple) and len(item) == 2:
        return [item]
    if not isinstance(item, str):
        return [(item, _NO_VALUE)]
    pairs, start = [], 0
    for end in re.finditer(rf"{_SIGN}\s*({_NUMBER})(?:[\s;]+|$)", item):
        if not (end[0].startswith("=") and re.search(_SUM, item[max(end.start() - 20, 0) : end.start()])):
            pairs.append((item[start : end.start()], end[1]))
            start = end.end()
    # The pairs must cover the whole text: `liver:2 spleen:1` is split, but `zone: 1 left` is a name.
    return pairs if pairs and start == len(item) else [(item, _NO_VALUE)]


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"{name!r} is not a name; {_FORMS}, with quotes around a name such as '1' or 'no'")
    return name.strip()


def _int_if_whole(number: Any) -> Any:
    """Turn a text or a float that spells a whole number into an int, and return anything else as it is."""
    match = isinstance(number, str | float) and re.fullmatch(r"\s*\+?(\d+)(\.0*)?\s*", str(number))
    return int(match[1]) if match else number
