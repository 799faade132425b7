"""Parse the settings that one source states into a layer, and merge layers into `Settings`."""

import difflib
import os
from collections.abc import Collection, ItemsView, KeysView, Mapping, ValuesView
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lowmem.errors import LowmemError
from lowmem.settings import limits
from lowmem.settings.recipes import in_channel_order, recipe_names
from lowmem.settings.schema import AUTO, AUTOMATIC, INPUT_MODE, NAMES, ModelSettings, Settings
from lowmem.settings.values import MOST_LABELS
from lowmem.settings.yaml_reader import read_yaml

Layer = dict[str, Any]  # A layer holds the parsed settings that one source states.
_FORMAT_2 = {"clicks", "click_sigma", "click_shape", "axes", "resize", "crop"}
_FORMAT_4 = {"channel_names", "pet_units"}


def setting_name(key: object) -> str:
    return str(key).strip().replace("-", "_")


def nearest(name: str, choices: Collection[str], cutoff: float = 0.0) -> str | None:
    """Return the choice that is spelt most like `name`, or None if none reaches the similarity `cutoff`."""
    return next(iter(difflib.get_close_matches(name[:100].lower(), choices, n=1, cutoff=cutoff)), None)


def parse_layer(given: Mapping[Any, Any], source: str, folder: Path, other_names: Collection[str] = ()) -> Layer:
    """Check and parse what `source` states. Paths are relative to `folder`.

    `other_names` are further keys that the caller reads itself. They too are suggested for a mistyped key.
    """
    raw: dict[str, Any] = {}
    network_arguments, automatic = {}, {}
    for key, value in given.items():
        name = setting_name(key)
        try:
            limits.check_extent(value)
            value = _plain(value)
            value = read_yaml(value) if name.startswith("network.") and isinstance(value, str) else value
        except (ValueError, RuntimeError) as error:  # Torch raises the second for a tensor without values.
            raise LowmemError(f"{source}: {key} cannot be read: {error}.") from error
        if name.startswith("network."):
            network_arguments[name.removeprefix("network.")] = value
        elif name in AUTOMATIC and isinstance(value, str) and value.strip().lower() == AUTO:
            automatic[name] = AUTO
        elif name in NAMES:
            raw[name] = value
        else:
            guess = nearest(name, [*NAMES, *other_names])
            raise LowmemError(f"{source}: there is no setting {key!r}. The nearest valid name is {guess!r}.")
    try:
        parsed = Settings(**raw)
    except ValidationError as error:
        fault = error.errors()[0]
        name, reason = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
        shown = "that" if name == "tracking_uri" else _shortened(raw[name])  # A URI may hold a password.
        raise LowmemError(f"{source}: {name} cannot be {shown}: {reason}.") from error

    layer: Layer = automatic | {name: getattr(parsed, name) for name in raw}
    if "sam_weights" in layer and os.path.exists(path := _anchored(Path(layer["sam_weights"]), folder)):  # noqa: PTH110
        layer["sam_weights"] = str(path)  # Otherwise it names a model on the hub.
    if network_arguments:
        if "network" in automatic:
            raise LowmemError(f"{source}: network.{min(network_arguments)} needs a stated 'network', not {AUTO}.")
        layer["network"] = layer.get("network", {}) | network_arguments
    return {name: _anchored(value, folder) for name, value in layer.items()}


def _anchored(value: Any, folder: Path) -> Any:
    """Make a path, or each of several, absolute."""
    if isinstance(value, tuple):
        return tuple(_anchored(item, folder) for item in value)
    return (folder / value.expanduser()).absolute() if isinstance(value, Path) else value


def _plain(value: Any) -> Any:
    """Turn NumPy's and torch's arrays and numbers, and any mapping or view of one, into Python's plain types."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | KeysView | ValuesView | ItemsView):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    # No setting is a larger array than a list of labels, and a weights file could hold one of any size.
    return value.tolist() if getattr(value, "ndim", 2) < 2 and sum(value.shape) <= MOST_LABELS + 1 else value


def _shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def merge(*layers: Layer) -> Layer:
    """Merge layers, of which the later win. A network's arguments add to the earlier ones unless its class changes."""
    merged: Layer = {}
    for layer in layers:
        earlier = merged.get("network", {})
        merged |= layer
        if "network" in layer and AUTO not in (earlier, layer["network"]):
            targets = [spec["_target_"] for spec in (earlier, layer["network"]) if "_target_" in spec]
            if len({str(target).rpartition(".")[2] for target in targets}) < 2:
                merged["network"] = earlier | layer["network"]
    return merged


def without_auto(layer: Layer) -> Layer:
    """Drop the settings that are `auto`, which Train is to choose."""
    return {name: value for name, value in layer.items() if name not in AUTOMATIC or value != AUTO}


def resolve(*layers: Layer) -> Settings:
    """Merge `layers` over the defaults. An `auto` setting keeps the value of an earlier layer."""
    layer = merge(*map(without_auto, layers))
    if "_target_" not in layer.get("network", {}):
        layer = merge({"network": Settings().network}, layer)
    if layer.get("clicks") == "labels":  # Without blending, a click costs only the patches that hold it.
        layer = {"blending": "none"} | layer
    # Until a data set has named the channels, recipes by name stay as they are.
    if layer.get("channel_names") and recipe_names(intensity := layer.get("intensity", "")):
        try:
            layer["intensity"] = in_channel_order(intensity, layer["channel_names"])
        except ValueError as error:
            raise LowmemError(f"intensity cannot be {intensity}: {error}.") from error
    return Settings(**layer)


def with_stated_channel_names(stored: Layer, stated: Layer) -> Layer:
    """Let the user name the channels of weights that have `stored` as many channels, but no names."""
    names, count = stated.get("channel_names", ()), stored.get("network", {}).get("in_channels", 1)
    return stored | {"channel_names": names} if stored.get("channel_names") == () and len(names) == count else stored


def parse_arguments(**arguments: Any) -> Settings:
    """Return the default settings, changed by those keyword `arguments` of a transform that are not None."""
    stated = {name: value for name, value in arguments.items() if value is not None}
    return resolve(parse_layer(stated, "Arguments", Path.cwd()))


def changed_input_mode(settings: ModelSettings) -> Layer:
    """Return, as JSON, the settings of `INPUT_MODE` that differ from their defaults."""
    return settings.model_dump(mode="json", include=set(INPUT_MODE), exclude_defaults=True)


def stored_format(settings: ModelSettings) -> int:
    """Return the oldest format of weights, and of a run's state, whose readers know all that `settings` change."""
    changed = changed_input_mode(settings)
    if changed.keys() & _FORMAT_4:
        return 4
    return 1 if not changed else 2 if changed.keys() <= _FORMAT_2 else 3


def with_default_input_mode(stored: Layer) -> Layer:
    """Fill in the defaults that `changed_input_mode` left out."""
    return {name: Settings.model_fields[name].default for name in INPUT_MODE} | stored


def as_text(value: Any) -> str:
    """Format a parsed value as a user would type it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
