"""Take the arguments of a bundle's transforms, inferer and network one by one, so that none is passed over."""

import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from lowmem.errors import LowmemError
from lowmem.models.importers.bundle_config import Unread
from lowmem.models.importers.bundle_expressions import is_component


class Component:
    """A component is a class that a config names with `_target_`, and its arguments. The class is never imported."""

    def __init__(self, value: Any, role: str) -> None:
        if isinstance(value, Unread):
            raise LowmemError(f"its {role} is unknown, because {value}")
        if not is_component(value) or not isinstance(value["_target_"], str):
            raise LowmemError(f"its config describes no {role} with a '_target_'")
        self.left = {name: each for name, each in value.items() if name not in ("_target_", "_desc_")}
        # MONAI's classes may be written with their module, and its transforms as `SpacingD` or `SpacingDict` too.
        self.name = re.sub(r"^monai\.(\w+\.)*", "", value["_target_"])
        self.name = re.sub(r"(?<=[a-z])(D|Dict)$", "d", self.name)
        require_no_side_effects(self.left.pop("_requires_", None))

    def take(self, name: str, default: Any = None) -> Any:
        """Return an argument, which must be data."""
        value = self.left.pop(name, default)
        if unread := next((each for each in leaves(value) if isinstance(each, Unread)), None):
            raise LowmemError(f"the {name} of its {self.name} is unknown, because {unread}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """Return an argument that is a number, or a list of equal ones."""
        value = self.take(name, default)
        first, *others = value if isinstance(value, list) and value else [value]
        is_number = isinstance(first, int | float) and abs(first) < 1e30 and not math.isnan(first)
        return first if is_number and all(each == first for each in others) else self.refuse(name, value)

    def choice(self, name: str, default: Any, *others: Any) -> Any:
        """Return an argument if it is one of these values, of which the first is MONAI's default."""
        value = self.take(name, default)
        return value if value == default or value in others else self.refuse(name, value)

    def ignore(self, *names: str) -> None:
        """Drop arguments that cannot change the mask."""
        for name in names:
            self.left.pop(name, None)

    def require_dtype(self, name: str = "dtype") -> None:
        """Refuse a cast to a type that would round the values."""
        value = self.left.pop(name, None)
        text = value.text if isinstance(value, Unread) else str(value)
        if not re.fullmatch(r"None|(\$(torch|numpy|np)\.)?(float|float32|float64|double)", text):
            self.refuse(name, text)

    def is_disabled(self) -> bool:
        value = self.take("_disabled_", False)
        return value.strip().lower() == "true" if isinstance(value, str) else bool(value)

    def finish(self) -> None:
        """Refuse any argument that has not been dealt with."""
        for name, value in self.left.items():
            self.refuse(name, value.text if isinstance(value, Unread) else value)

    def require_before(self, done: list[str], *names: str) -> None:
        """Refuse this transform if any of `names` is among those that are `done`."""
        for name in names:
            if name in done:
                self.refuse_after(name)

    def refuse_after(self, earlier: str) -> NoReturn:
        raise LowmemError(f"{self.name} after {earlier} is not supported")

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise LowmemError(f"{self.name} with {name}={str(value)[:120]} is not supported")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def require_no_side_effects(statements: Any) -> None:
    """Refuse code that is handed a network, a transform or another component, since it may change that."""
    for each in statements if isinstance(statements, list) else [statements]:
        if isinstance(each, list):
            require_no_side_effects(each)
        elif isinstance(each, Unread) and each.uses_component:
            raise LowmemError(f"it may change its mask with a step that is unknown, because {each}")


def transforms_of(value: Any, role: str) -> Iterator[Component]:
    """Yield the enabled transforms of a `Compose` or a list in their order, however they are nested."""
    if isinstance(value, list):
        for each in value:
            yield from transforms_of(each, role)
    elif value is not None and not (step := Component(value, role)).is_disabled():
        if step.name != "Compose":
            yield step
            return
        transforms = step.left.pop("transforms", None)
        step.choice("lazy", False)
        step.ignore("log_stats", "map_items")
        step.finish()
        yield from transforms_of(transforms, role)


def acts_on(step: Component, key: str, *for_each_key: str) -> bool:
    """Return whether a transform acts on `key`. The arguments `for_each_key` are narrowed to that key's values."""
    keys = step.take("keys", [])
    keys = keys if isinstance(keys, list) else [keys]
    step.ignore("allow_missing_keys")
    for name in for_each_key if key in keys else ():
        if isinstance(values := step.left.get(name), list) and len(values) == len(keys):
            step.left[name] = values[keys.index(key)]
    return key in keys
