"""Settings on their way to a client's option tables, and back in its requests."""

import logging
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from monailabel.utils.others import generic

from lowmem import LowmemError
from lowmem.devices.gpu import gpu_names
from lowmem.settings.layers import as_text, nearest, setting_name
from lowmem.settings.schema import AUTO, NAMES, Settings
from lowmem.settings.values import PRECISIONS, SPEEDS
from lowmem.utils.units import size_text
from lowmem.volumes.files import EXTENSIONS, split_name
from lowmem_app.utils.temp_files import scratch_folder

logger = logging.getLogger(__name__)

_SWITCH = ("auto", "false", "true")
_CHOICES = {"all_in_gpu": _SWITCH, "checkpointing": _SWITCH, "precision": PRECISIONS, "speed": SPEEDS}
_STOCK_NAMES = {"train_batch_size": "batch_size", "sw_overlap": "overlap"}
# Keys that the server and its clients add, and options of the stock tasks that have no part to play here.
_NOT_SETTINGS = {
    *("model", "image", "images", "label", "labels", "session", "client_id", "description", "logging", "timeout"),
    *("save_label", "label_tag", "label_info", "label_prompt", "foreground", "background", "reset_state", "slice"),
    *("result_extension", "result_dtype", "result_compress", "result_write_to_file", "restore_label_idx"),
    *("roi", "_id", "_image_id", "max_workers", "max_batch_size"),
    *("name", "val_batch_size", "gpus", "local_rank", "dataset", "dataloader", "run_id"),
    *("tracking", "tracking_uri", "tracking_experiment_name", "tracking_run_name"),
    *("cache_transforms", "cache_transforms_in_memory", "cache_transforms_ttl", "preload"),
    *("distributed_backend", "distributed_url", "checkpoint"),
}


def _device_map() -> dict[str, str]:
    """The devices that can be used, under the names that MONAI Label gives them."""
    names = gpu_names()
    if len(names) < 2:
        return {names[0]: "cuda"} if names else {"cpu": "cpu"}
    return {f"{name}:{index}": f"cuda:{index}" for index, name in enumerate(names)}


# MONAI Label's own two raise where a card is present but CUDA cannot start, also in its batch and scribbles tasks.
generic.device_map = _device_map
generic.device_list = lambda: list(_device_map())


def option_table(settings: Settings, names: Collection[str], automatic: Collection[str]) -> dict[str, Any]:
    """Slicer types each control by its value: sizes go as text, and a list is a drop-down with its default first.

    It also sends every value back, which would turn what Train has chosen into what the user states.
    """
    table = {name: AUTO if name in automatic else _control(name, getattr(settings, name)) for name in names}
    devices = _device_map() | {"cpu": "cpu"}
    chosen = settings.device.removesuffix(":0")
    return {"device": sorted(devices, key=lambda name: devices[name].removesuffix(":0") != chosen), **table}


def _control(name: str, value: Any) -> Any:
    if name == "gpu_budget":
        return "auto" if value is None else size_text(value)
    # A ticked all_in_gpu steps down as `auto` does, so the checkbox loses nothing.
    if name in _CHOICES and not (name == "all_in_gpu" and isinstance(value, bool)):
        return sorted(_CHOICES[name], key=lambda choice: choice != str(value).lower())
    return as_text(value) if isinstance(value, tuple) else value


def requested_settings(request: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
    """The settings in a request. A key that is almost a setting's name is kept, to be refused by that name."""
    settings: dict[str, Any] = {}
    for key, value in request.items():
        name = setting_name(key)
        if name in _NOT_SETTINGS or key in ignored or value is None:
            continue
        if isinstance(value, list) and value and name in ("device", *_CHOICES):
            value = value[0]  # a drop-down that nobody touched
        if name in _STOCK_NAMES:
            settings.setdefault(_STOCK_NAMES[name], value)
        elif name == "device":
            settings[name] = generic.name_to_device(str(value))
        elif nearest(name.partition(".")[0], [*NAMES, *_STOCK_NAMES], cutoff=0.7):
            settings[name] = value
        else:
            logger.warning("The request's key %r is no setting, and is ignored.", key)
    return settings


def mask_path(scan: Path, request: Mapping[str, Any]) -> Path:
    """The server deletes this file once it has replied."""
    own = split_name(scan)[1]
    extension = request.get("result_extension") or (own if own in EXTENSIONS else ".nrrd")
    if extension not in EXTENSIONS:
        raise LowmemError(f"result_extension cannot be {extension!r}. Choose from {', '.join(EXTENSIONS)}.")
    return scratch_folder() / f"mask-{uuid.uuid4().hex}{extension}"


def is_compressed(request: Mapping[str, Any]) -> bool:
    """Whether a NRRD mask is. OHIF asks for a raw one, and cannot unpack one with an odd number of voxels."""
    return str(request.get("result_compress", True)).lower() != "false"
