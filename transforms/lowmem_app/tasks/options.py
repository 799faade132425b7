"""Offer settings in the option tables of Slicer and OHIF, and read the options that their requests bring back."""

import logging
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from monailabel.utils.others import generic

from lowmem import LowmemError
from lowmem.devices.gpu import gpu_names
from lowmem.models.model import Model
from lowmem.settings.layers import as_text, nearest, setting_name
from lowmem.settings.sam import PLANES
from lowmem.settings.schema import AUTO, NAMES, TRAINED, SamSettings, Settings
from lowmem.settings.values import PRECISIONS, SPEEDS
from lowmem.utils.units import size_text
from lowmem.volumes.names import EXTENSIONS, split_name
from lowmem_app.datastore.pairing import DICOM
from lowmem_app.utils.temp_files import temp_folder

logger = logging.getLogger(__name__)

HARDWARE_OPTIONS = ("all_in_gpu", "gpu_budget", "precision")
WARNING_DIALOG = "warning_dialog"  # an option that only Slicer is offered
_SWITCH = ("auto", "false", "true")
_CHOICES = {"all_in_gpu": _SWITCH, "checkpointing": _SWITCH, "precision": PRECISIONS, "speed": SPEEDS}
_CHOICES |= {"sam_plane": PLANES}
# Clients send keys such as `action` and `zoom` for ends of their own, so those that resemble these names are ignored.
_OF_IMPORTED_MODELS = ("activation", "resampling", "zoom", "crop_above", "crop_margin", "cascade_channels")
_REQUEST_NAMES = [name for name in NAMES if name not in (*_OF_IMPORTED_MODELS, *SamSettings.model_fields)]
_STOCK_NAMES = {"train_batch_size": "batch_size", "sw_overlap": "overlap"}
_DECLARED_VALUES = ("declared_values", "restore_label_idx")  # our name for the option, and MONAI Label's
# The server, its clients and the stock tasks use these keys, and none of them is a setting here.
_NOT_SETTINGS = {
    *("model", "image", "images", "label", "labels", "session", "client_id", "description", "logging", "timeout"),
    *("save_label", "label_tag", "label_info", "label_prompt", "foreground", "background", "reset_state", "slice"),
    *("result_extension", "result_dtype", "result_compress", "result_write_to_file"),
    *(*_DECLARED_VALUES, "roi", "_id", "_image_id", "max_workers", "max_batch_size"),
    *("name", "val_batch_size", "gpus", "local_rank", "dataset", "dataloader", "run_id"),
    *("tracking", "tracking_uri", "tracking_experiment_name", "tracking_run_name"),
    *("cache_transforms", "cache_transforms_in_memory", "cache_transforms_ttl", "preload"),
    *("distributed_backend", "distributed_url", "checkpoint", "folder", "pylab", "cache_image"),
    WARNING_DIALOG,
}


def _device_map() -> dict[str, str]:
    """Map the names that MONAI Label gives the usable devices to torch's names for them."""
    names = gpu_names()
    if len(names) < 2:
        return {names[0]: "cuda"} if names else {"cpu": "cpu"}
    return {f"{name}:{index}": f"cuda:{index}" for index, name in enumerate(names)}


# MONAI Label's versions, which its batch and scribbles tasks call, raise if there is a GPU but CUDA cannot start.
generic.device_map = _device_map
generic.device_list = lambda: list(_device_map())


def known_options(model: Model, names: Collection[str]) -> list[str]:
    """Leave out what imported weights will say once they are downloaded. Slicer would send the placeholders back."""
    is_pending = model.serves_foreign_weights and not model.weights_path()
    return [name for name in names if not (is_pending and name in TRAINED)]


def option_table(settings: Settings, names: Collection[str], automatic: Collection[str]) -> dict[str, Any]:
    """Return the options `names` with their defaults, from which Slicer infers the type of each control.

    Sizes are text, and a list is a drop-down with its default first. An `automatic` setting shows as "auto": Slicer
    sends every value back, which would otherwise turn Train's choice into the user's.
    """
    table = {name: AUTO if name in automatic else _default_of_control(name, getattr(settings, name)) for name in names}
    devices = _device_map() | {"cpu": "cpu"}
    chosen = settings.device.removesuffix(":0")
    return {"device": sorted(devices, key=lambda name: devices[name].removesuffix(":0") != chosen), **table}


def _default_of_control(name: str, value: Any) -> Any:
    if name == "gpu_budget":
        return "auto" if value is None else size_text(value)
    # A ticked all_in_gpu falls back to less GPU memory as `auto` does, so the checkbox loses nothing.
    if name in _CHOICES and not (name == "all_in_gpu" and isinstance(value, bool)):
        return sorted(_CHOICES[name], key=lambda choice: choice != str(value).lower())
    return as_text(value) if isinstance(value, tuple) else value


def requested_settings(
    request: Mapping[str, Any], ignored: Collection[str] = (), own: Collection[str] = ()
) -> dict[str, Any]:
    """Pick the settings out of a request. A key that is almost a setting's name is kept, so that it is refused.

    `own` names the settings that only the caller's kind of model has.
    """
    settings: dict[str, Any] = {}
    for key, value in request.items():
        name = setting_name(key)
        if name in _NOT_SETTINGS or key in ignored or value is None:
            continue
        if isinstance(value, list) and value and name in ("device", *_CHOICES):
            value = value[0]  # the drop-down was left untouched
        if name in _STOCK_NAMES:
            settings.setdefault(_STOCK_NAMES[name], value)
        elif name == "device":
            settings[name] = generic.name_to_device(str(value))
        elif nearest(name.partition(".")[0], [*_REQUEST_NAMES, *_STOCK_NAMES, *own], cutoff=0.7):
            settings[name] = value
        else:
            logger.warning("The request's key %r is no setting, and is ignored.", key)
    return settings


def mask_path(scan: Path, request: Mapping[str, Any]) -> Path:
    """Return a new temporary path for the request's mask. The server deletes the file once it has replied."""
    scan_extension = split_name(scan)[1]
    extension = request.get("result_extension") or (scan_extension if scan_extension in EXTENSIONS else ".nrrd")
    if extension not in (choices := (*EXTENSIONS, DICOM)):
        raise LowmemError(f"result_extension cannot be {extension!r}. Choose from {', '.join(choices)}.")
    return temp_folder() / f"mask-{uuid.uuid4().hex}{extension}"


def wants_compression(request: Mapping[str, Any]) -> bool:
    """OHIF asks for a raw NRRD mask, and cannot unpack a compressed one with an odd number of voxels."""
    return str(request.get("result_compress", True)).lower() != "false"


def wants_declared_values(request: Mapping[str, Any]) -> bool:
    """Read `declared_values`, or else MONAI Label's name for it. No table offers it: Slicer needs the values 1..N."""
    by_name = {setting_name(key): value for key, value in request.items()}
    if (value := by_name.get("declared_values")) is None:
        value = by_name.get("restore_label_idx")
    elif str(value).lower() not in ("true", "false"):
        raise LowmemError(f"declared_values cannot be {value!r}. Give true or false.")
    return str(value).lower() == "true"


def spelling_warnings(request: Mapping[str, Any]) -> list[str]:
    """Warn of a key that is almost `declared_values`, since the mask then holds other values than its sender thinks."""
    unknown = (key for key in request if setting_name(key) not in _NOT_SETTINGS)
    guesses = {key: nearest(key, _DECLARED_VALUES, cutoff=0.7) for key in unknown}
    return [f"The key {key!r} is ignored. Did you mean {guess!r}?" for key, guess in guesses.items() if guess]
