"""Read the setting `intensity`, which has one recipe for all channels, or one for each with `;` between them."""

import math
from dataclasses import dataclass
from typing import Any

from lowmem.settings.values import items

Recipes = str | tuple[float, float]  # This is the setting's value. A plain window is a pair, and all else is text.

NAMED = ("radiology", "zscore", "none")
# Each list of words is in the order in which they are written.
_ZSCORE_WORDS = ("nonzero", "masked", "first")
_WINDOW_WORDS = ("percentiles", "first", "unclipped", "to", "sigmoid", "smooth", "stretch")


@dataclass(frozen=True)
class Recipe:
    """A recipe says how one channel is normalised."""

    name: str  # It is one of `NAMED`, or "window".
    window: tuple[float, float] = (0.0, 1.0)
    words: tuple[str, ...] = ()
    to: tuple[float, float] = (0.0, 1.0)  # The window is mapped to this range.

    def __str__(self) -> str:
        words = [f"to,{self.to[0]},{self.to[1]}" if word == "to" else word for word in self.words]
        return ",".join([*(map(str, self.window) if self.name == "window" else [self.name]), *words])


def read_intensity(value: Any) -> Recipes:
    """Check the setting, and give equal recipes one spelling."""
    recipes = _recipes(value)
    if len(set(recipes)) > 1:
        return ";".join(map(str, recipes))
    return recipes[0].window if (recipes[0].name, recipes[0].words) == ("window", ()) else str(recipes[0])


def channel_recipes(intensity: Recipes, channels: int) -> list[Recipe]:
    """Return the recipe of each channel, or the recipes as they are stated if there are several."""
    recipes = _recipes(intensity)
    return recipes * channels if len(recipes) == 1 else recipes


def _recipes(value: Any) -> list[Recipe]:
    return [_recipe(items(each)) for each in (value.split(";") if isinstance(value, str) else [value])]


def _recipe(given: list[Any]) -> Recipe:
    words = [str(item).lower() for item in given]
    if words and words[0] in NAMED:
        return Recipe(words[0], words=_in_order(words[1:], _ZSCORE_WORDS if words[0] == "zscore" else (), words[0]))
    advice = f"choose from {', '.join(NAMED)}, or give a window from low to high, as in -175,250"
    window, words, to = _range(given[:2], advice), words[2:], (0.0, 1.0)
    if "to" in words:
        numbers = slice(words.index("to") + 1, words.index("to") + 3)
        to = _range(words[numbers], "'to' must be followed by a range from low to high, as in to,-1,1")
        del words[numbers]
    if "percentiles" in words and not 0 <= window[0] < window[1] <= 100:
        raise ValueError("percentiles lie from 0 to 100")
    return Recipe("window", window, _in_order(words, _WINDOW_WORDS, "a window from low to high"), to)


def _range(given: list[Any], advice: str) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(advice)
    return low, high


def _in_order(words: list[str], allowed: tuple[str, ...], after: str) -> tuple[str, ...]:
    if not set(words) <= set(allowed):
        raise ValueError(f"{after} can only be followed by {', '.join(allowed) or 'nothing'}")
    return tuple(word for word in allowed if word in words)
