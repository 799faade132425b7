"""Read a bundle's config as data, with its `@` references and `%` macros resolved."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.importers.bundle_expressions import REFERENCE, is_component, read_expression
from lowmem.settings.limits import LONGEST_TEXT, TOO_LONG, check_extent
from lowmem.settings.yaml_reader import read_yaml

Place = tuple[str, ...]  # These keys and list indices lead from the top of a config to one of its values.

_MOST_STEPS = 100_000  # Macros that use each other twice would double the work at each level.
_SEPARATOR = re.compile("#|::")
_OTHER_FILE = re.compile(r"(.*\.(?:json|ya?ml))(?:(?:#|::)(.*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Unread:
    """This stands for a value that cannot be had as data. That matters only if the mask depends on it."""

    text: str
    reason: str
    uses_component: bool = False

    def __str__(self) -> str:
        return f"{self.text[:120]!r} {self.reason}"


def read_mapping(file: Path) -> dict[str, Any]:
    """Read a JSON or YAML file."""
    try:
        with file.open("rb") as stream:
            text = stream.read(LONGEST_TEXT + 1)
        if len(text) > LONGEST_TEXT:
            raise ValueError(TOO_LONG)
        content = json.loads(text) if file.suffix.lower() == ".json" else read_yaml(text)
    except (OSError, ValueError, RecursionError) as error:
        raise LowmemError(f"{file} cannot be read: {error}.") from error
    if not isinstance(content, dict):
        raise LowmemError(f"{file} must hold names with their values.")
    return content


def inside(root: Path, path: str) -> Path:
    """Return the file that a config names, relative to the bundle's folder, or raise ValueError if it lies outside."""
    file = Path(os.path.normpath(root / path.replace("\\", "/")))
    if not file.is_relative_to(root):
        raise ValueError("lies outside the bundle's folder")
    return file


class Config:
    """A config gives plain data, in which `Unread` takes the place of all that is not."""

    def __init__(self, root: Path, content: dict[str, Any]) -> None:
        self.root, self._content = root, content | {"bundle_root": "."}
        self._values: dict[Place, Any] = {}
        self._files: dict[Path, dict[str, Any]] = {}
        self._steps = 0

    def get(self, *names: str) -> Any:
        """Return the value of the first of these top-level names that the config has, or else None."""
        try:
            return next((self._value((name,)) for name in names if name in self._content), None)
        except RecursionError as error:
            raise LowmemError(f"its {names[0]} is nested too deeply") from error

    def _value(self, place: Place) -> Any:
        if place not in self._values:
            self._values[place] = Unread("#".join(place), "refers to itself")
            try:
                value = self._resolved(self._written(self._content, place), place)
                check_extent(value)
            except ValueError as error:
                value = Unread("#".join(place), f"cannot be read: {error}")
            self._values[place] = value
        return self._values[place]

    def _resolved(self, written: Any, place: Place) -> Any:
        if isinstance(written, dict):
            return {str(key): self._value((*place, str(key))) for key in written}
        if isinstance(written, list):
            return [self._value((*place, str(index))) for index in range(len(written))]
        if isinstance(written, str) and written.startswith("@"):
            return self._value(_place_of(written[1:], place))
        if isinstance(written, str) and written.startswith("$"):
            return self._expression(written, place)
        return written

    def _expression(self, text: str, place: Place) -> Any:
        def look_up(reference: str) -> Any:
            if isinstance(value := self._value(_place_of(reference, place)), Unread):
                raise ValueError(f"depends on @{reference}, and {value}")
            return value

        try:
            return read_expression(text, look_up)
        except ValueError as error:
            used = [self._value(_place_of(reference, place)) for reference in REFERENCE.findall(text)]
            return Unread(text, str(error), any(map(_holds_component, used)))

    def _written(self, content: Any, place: Place) -> Any:
        """Return what is written at `place`, after replacing the macros on the way by what they copy."""
        for depth, key in enumerate(place, start=1):
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise LowmemError("its config has too many values, counting each use of a macro")
            if isinstance(content, list) and key.isdecimal() and int(key) < len(content):
                content = content[int(key)]
            elif isinstance(content, dict) and (same := [key] * (key in content) or _spelt(key, content)):
                content = content[same[0]]
            else:
                raise ValueError("the config has no such value")
            if isinstance(content, str) and content.startswith("%"):
                content = self._macro(content[1:], place[:depth])
        return content

    def _macro(self, name: str, place: Place) -> Any:
        if not (other := _OTHER_FILE.fullmatch(name)):
            return self._written(self._content, _place_of(name, place))
        try:
            file = inside(self.root, other[1])
        except ValueError as error:
            raise ValueError(f"{other[1]} {error}") from error
        # MONAI looks in the working folder, which is the bundle's or that of its configs.
        file = file if file.is_file() else self.root / "configs" / file.name
        if file not in self._files:
            self._files[file] = read_mapping(file)
        return self._written(self._files[file], _place_of(other[2], ()) if other[2] else ())


def _spelt(key: str, content: dict[Any, Any]) -> list[Any]:
    """Find the keys that YAML has read as numbers or truth values."""
    return [each for each in content if str(each) == key]


def _place_of(reference: str, within: Place) -> Place:
    """Return where a reference points. Each separator at its start goes one level up from `within`."""
    keys = _SEPARATOR.split(reference)
    levels = next((count for count, key in enumerate(keys) if key), len(keys))
    return (*within[:-levels], *keys[levels:]) if levels else tuple(keys)


def _holds_component(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_component, value))
    return is_component(value) or (isinstance(value, Unread) and value.uses_component)
