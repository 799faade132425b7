"""Read the network of a bundle or an Auto3DSeg model, which must be one of MONAI's segmentation networks."""

import inspect
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.importers.bundle_components import Component
from lowmem.networks.build import is_plain_network, network_class
from lowmem.settings.values import MOST_LABELS

# Each of these gives one tensor of logits, and none downloads anything.
NETWORKS = (
    "AttentionUnet",
    "BasicUNet",
    "DynUNet",
    "HighResNet",
    "MedNeXt",
    "SegResNet",
    "SegResNetDS",
    "SwinUNETR",
    "UNet",
    "UNETR",
    "VNet",
)
# MONAI has renamed these arguments, or has dropped them because they did not affect the output.
_RENAMED = {"dimensions": "spatial_dims", "pos_embed": "proj_type"}
_DROPPED = {"SwinUNETR": ("img_size",), "VNet": ("dropout_prob",)}
_MOST_CHANNELS = 256


def read_network(value: Any) -> tuple[dict[str, Any], int]:
    """Return the setting `network` and its number of outputs. The setting omits that, so that labels can be added."""
    network = Component(value, "network")
    name = next((name for name in NETWORKS if name.lower() == network.name.lower()), None)
    if name is None:
        raise LowmemError(f"its network {network.name} is none of MONAI's {', '.join(NETWORKS)}")
    network.ignore(*_DROPPED.get(name, ()))
    arguments = {_RENAMED.get(key, key): network.take(key) for key in list(network.left)}
    if not is_plain_network(arguments | {"_target_": name}):
        raise LowmemError(f"the arguments of its network {name} name other classes or hold code")
    parameters = inspect.signature(network_class({"_target_": name})).parameters
    if unknown := [key for key in arguments if key not in parameters]:
        network.refuse(unknown[0], arguments[unknown[0]])

    def counted(key: str, least: int, most: int) -> int:
        count = arguments.pop(key, parameters[key].default)
        is_missing = count is inspect.Parameter.empty
        return (
            count
            if type(count) is int and least <= count <= most
            else network.refuse(key, None if is_missing else count)
        )

    counted("spatial_dims", 3, 3)
    channels, outputs = counted("in_channels", 1, _MOST_CHANNELS), counted("out_channels", 1, MOST_LABELS + 1)
    return {"_target_": name, "in_channels": channels} | _without_apex(arguments), outputs


def _without_apex(value: Any) -> Any:
    """Replace NVIDIA Apex's instance norm by torch's, which has the same weights."""
    if isinstance(value, dict):
        return {key: _without_apex(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_apex(each) for each in value]
    return "instance" if isinstance(value, str) and value.lower() == "instance_nvfuser" else value
