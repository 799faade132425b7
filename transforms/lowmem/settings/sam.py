"""Read the values of the settings that only SAM 2 has."""

import math
from typing import Any

from lowmem.settings.values import items

MODELS = ("sam_2d", "sam_3d")
DEFAULT_WEIGHTS = "facebook/sam2.1-hiera-tiny"
PLANES = ("auto", "axial", "coronal", "sagittal", "file")
DIRECTIONS = ("both", "forward")
STOCK = "stock"  # This window shows a slice as the stock app does.
# Each is the lowest and the highest HU.
WINDOWS = {
    "soft_tissue": (-160.0, 240.0),
    "contrast": (-200.0, 600.0),
    "bone": (-450.0, 1050.0),
    "lung": (-1350.0, 150.0),
    "brain": (0.0, 80.0),
}
SIZES = range(256, 1025, 32)  # The image encoder needs a multiple of 32.


def window(value: Any) -> str | tuple[float, float]:
    name, names = "_".join(str(value).lower().replace("-", " ").split()), ("auto", *WINDOWS, STOCK)
    if name in names:
        return name
    try:
        low, high = map(float, items(value.replace("−", "-") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"give the lowest and the highest value, as in -160,240, or choose from {', '.join(names)}")
    return low, high


def size(pixels: int) -> int:
    if pixels and pixels not in SIZES:
        raise ValueError(f"give auto, or a multiple of {SIZES.step} from {SIZES[0]} to {SIZES[-1]}")
    return pixels


def weights(value: Any) -> str:
    if not (text := "" if value is None else str(value).strip()):
        raise ValueError(f"give a file, a folder, or a model on the hub such as {DEFAULT_WEIGHTS}")
    return text
