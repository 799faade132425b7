"""Read a network's arguments as people type them. Its constructor would take the text "false" for true."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

_WORDS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_NUMBER = r"[-+]?(\d{1,50}(\.\d*)?|\.\d+)([eE][-+]?\d+)?"


def is_known_network(cls: type) -> bool:
    """Return whether `cls` is MONAI's or nnU-Net's, and so takes no text that spells a number."""
    return cls.__module__.startswith(("monai.", "lowmem."))


def typed_arguments(spec: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """Turn texts that spell numbers or truth values into those, except where `cls` may want a text."""
    parameters = inspect.signature(cls).parameters
    return {
        name: unquoted(value) if is_known_network(cls) or _takes_no_text(parameters.get(name)) else value
        for name, value in spec.items()
    }


def _takes_no_text(parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, int | float) or any(numbers_in(parameter.default))
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    return bool(words & {"int", "float", "bool"}) and "str" not in words


def unquoted(value: Any) -> Any:
    """Turn each text in `value` that spells a number, a list of numbers, a truth value or None into that."""
    if isinstance(value, Mapping):
        return value if "_target_" in value else {name: unquoted(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(unquoted, value))
    if not isinstance(value, str):
        return value
    word = value.strip()
    if re.fullmatch(_NUMBER, word):
        return int(word) if word.lstrip("+-").isdecimal() else float(word)
    items = [item.strip() for item in word.strip("[]()").split(",")]
    if all(re.fullmatch(_NUMBER, item) for item in items):
        return unquoted(items)
    return None if word in ("None", "null") else _WORDS.get(word.lower(), value)


def numbers_in(value: Any) -> Iterator[int | float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from numbers_in(each)
