"""An argument that has a setting's name takes that setting's values."""

from pathlib import Path
from typing import Any

from lowmem.settings.layers import parse_layer, resolve
from lowmem.settings.schema import Settings


def parsed(**arguments: Any) -> Settings:
    """Those that are None keep their defaults."""
    return resolve(
        parse_layer({name: value for name, value in arguments.items() if value is not None}, "Arguments", Path.cwd())
    )
