"""Parse the arguments of the public transforms, which take the values of the settings of the same names."""

from pathlib import Path
from typing import Any

from lowmem.settings.layers import parse_layer, resolve
from lowmem.settings.schema import Settings


def parsed(**arguments: Any) -> Settings:
    """Return the default settings, changed by the `arguments` that are not None."""
    stated = {name: value for name, value in arguments.items() if value is not None}
    return resolve(parse_layer(stated, "Arguments", Path.cwd()))
