"""Settings on their way to a client's option tables, and back in its requests."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from monailabel.utils.others.generic import device_map, name_to_device

from lowmem.models.settings import NAMES, Settings, as_text, nearest, setting_name

logger = logging.getLogger(__name__)

_STOCK_NAMES = {"train_batch_size": "batch_size", "sw_overlap": "overlap"}
# Keys that the server and its clients add, and options of the stock tasks that have no part to play here.
_NOT_SETTINGS = {
    *("model", "image", "images", "label", "labels", "session", "client_id", "description", "logging", "timeout"),
    *("save_label", "label_tag", "label_info", "label_prompt", "foreground", "background", "reset_state", "slice"),
    *("result_extension", "result_dtype", "result_compress", "result_write_to_file", "restore_label_idx"),
    *("largest_cc", "roi", "sw_batch_size", "_id", "_image_id", "max_workers", "max_batch_size"),
    *("name", "val_batch_size", "multi_gpu", "gpus", "local_rank", "dataset", "dataloader", "run_id"),
    *("tracking", "tracking_uri", "tracking_experiment_name", "tracking_run_name"),
    *("distributed_backend", "distributed_url"),
}


def option_table(settings: Settings, names: Collection[str]) -> dict[str, Any]:
    """Slicer types each control by its value: sizes go as text, and a list is a drop-down with its default first."""
    table = {name: getattr(settings, name) for name in names}
    table = {name: as_text(value) if isinstance(value, tuple) else value for name, value in table.items()}
    devices = device_map() | {"cpu": "cpu"}
    chosen = settings.device.removesuffix(":0")
    return {"device": sorted(devices, key=lambda name: devices[name].removesuffix(":0") != chosen), **table}


def requested_settings(request: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, Any]:
    """The settings in a request. A key that is almost a setting's name is kept, to be refused by that name."""
    settings: dict[str, Any] = {}
    for key, value in request.items():
        name = setting_name(key)
        if name in _NOT_SETTINGS or key in ignored or value is None:
            continue
        if isinstance(value, list) and value and name in ("device", "all_in_gpu"):
            value = value[0]  # a drop-down that nobody touched
        if name in _STOCK_NAMES:
            settings.setdefault(_STOCK_NAMES[name], value)
        elif name == "device":
            settings[name] = name_to_device(str(value))
        elif nearest(name.partition(".")[0], [*NAMES, *_STOCK_NAMES], cutoff=0.7):
            settings[name] = value
        else:
            logger.warning("The request's key %r is no setting, and is ignored.", key)
    return settings
