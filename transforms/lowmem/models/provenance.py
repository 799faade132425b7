"""Tell the weights of one foreign model from those of another, which may have the same name and the same shapes."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import meta_checkpoint

_TAIL_BYTES = 2**20
# nnU-Net and Auto3DSeg record these things in a checkpoint, each under this row of keys.
_RECORDED = {
    "data set": ("init_args", "plans", "dataset_name"),
    "plans": ("init_args", "plans", "plans_name"),
    "configuration": ("init_args", "configuration"),
    "labels": ("init_args", "dataset_json", "labels"),
    "intensities": ("init_args", "plans", "foreground_intensity_properties_per_channel"),
    "class names": ("config", "class_names"),
    "spacing": ("config", "resample_resolution"),
    "normalisation": ("config", "normalize_mode"),
    "window": ("config", "intensity_bounds"),
}


def fingerprint(weights: Path) -> str:
    """Return a digest that stays the same when the file is moved. Torch's files end with a CRC of every tensor."""
    with weights.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return hashlib.sha256(file.read()).hexdigest()


def require_same_training(other: Path, own: Path) -> None:
    """Refuse `other` in place of, or beside, a model's `own` weights if the two files record different trainings."""
    for what, keys in _RECORDED.items():
        theirs, ours = _recorded(other, keys), _recorded(own, keys)
        if None not in (theirs, ours) and theirs != ours:
            raise LowmemError(
                f"{other} and {own} differ in their {what}: {theirs:.100} and {ours:.100}. They belong to different "
                "models, so give the folder of the one that you want as the model."
            )


def _recorded(weights: Path, keys: tuple[str, ...]) -> str | None:
    with suppress(LookupError, TypeError):
        value: Any = meta_checkpoint(weights).entries
        for key in keys:
            value = value[key]
        return repr(value)
    return None
