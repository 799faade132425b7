"""Turn a bundle's preprocessing, in its order, into the settings that give the network the same input."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.importers.bundle_components import Component, acts_on, transforms_of
from lowmem.preprocessing.intensity import STOCK_SIGMA
from lowmem.settings.recipes import Recipe

_READERS = ("ITKReader", "NibabelReader", "NrrdReader", "itkreader", "nibabelreader", "nrrdreader")
_UNCHANGED = Recipe("none")


def read_preprocessing(value: Any, channels: int) -> dict[str, Any]:
    """Return unparsed model settings. A transform, an argument or an order that they cannot express is refused."""
    steps = list(transforms_of(value, "preprocessing"))
    if unknown := [step.name for step in steps if step.name not in _STEPS]:
        raise LowmemError(f"its preprocessing has {unknown[0]}, which is not supported")
    steps = [step for step in steps if acts_on(step, "image", "mode", "padding_mode", "align_corners", "dtype")]
    if not steps or steps[0].name != "LoadImaged":
        raise LowmemError("its preprocessing does not start with a LoadImaged of 'image'")
    state = _Preprocessing(channels, resamples=any(step.name == "Spacingd" for step in steps))
    for step in steps:
        step.choice("lazy", False)
        _STEPS[step.name](state, step)
        step.finish()
        state.done.append(step.name)
    return state.settings | {"intensity": str(state.recipe)}


class _Preprocessing:
    """This holds the settings for the transforms so far, and has a method that adds each kind of transform."""

    def __init__(self, channels: int, resamples: bool) -> None:
        self.settings: dict[str, Any] = {"axes": "file", "resampling": "monai" if resamples else "none", "spacing": 1}
        self.recipe = _UNCHANGED
        self.done: list[str] = []
        self._channels, self._resamples = channels, resamples
        self._last_intensity_step = ""

    def load(self, step: Component) -> None:
        step.require_before(self.done, "LoadImaged")
        step.choice("reader", None, *_READERS)
        step.require_dtype()
        step.ignore("image_only", "ensure_channel_first", "meta_keys", "meta_key_postfix", "overwriting", "simple_keys")

    def convert(self, step: Component) -> None:
        """Accept a transform that changes only how the voxels are held."""
        step.require_dtype()
        step.choice("channel_dim", None, "no_channel", -1)
        step.ignore("data_type", "device", "track_meta", "wrap_sequence", "strict_check", "meta_keys")

    def orient(self, step: Component) -> None:
        # A grid starts at the first voxel, so flipping the scan after Spacingd gives another grid than before it.
        step.require_before(self.done, "Spacingd", "Orientationd")
        step.choice("labels", None, [["L", "R"], ["P", "A"], ["I", "S"]])
        codes = step.take("axcodes")
        codes = "RAS" if step.take("as_closest_canonical") else codes
        is_valid = isinstance(codes, str) and sorted("RLAPSI".find(code) // 2 for code in codes) == [0, 1, 2]
        self.settings["axes"] = codes.lower() if is_valid else step.refuse("axcodes", codes)

    def resample(self, step: Component) -> None:
        step.require_before(self.done, "Spacingd")
        self.settings["spacing"] = spacing = step.take("pixdim")
        if (
            not all(isinstance(each, int | float) and each > 0 for each in spacing)
            if isinstance(spacing, list)
            else not spacing
        ):
            step.refuse("pixdim", spacing)
        step.choice("mode", "bilinear", "trilinear")
        step.choice("padding_mode", "border")
        for name in ("diagonal", "align_corners", "scale_extent", "recompute_affine"):
            step.choice(name, False)
        step.require_dtype()
        step.ignore("ensure_same_shape", "meta_keys", "meta_key_postfix")

    def crop(self, step: Component) -> None:
        step.require_before(self.done, "Spacingd", "CropForegroundd")
        step.choice("source_key", "image")
        step.choice("k_divisible", 1)
        self.settings["crop_margin"] = margin = step.number("margin", 0)
        if not step.take("allow_smaller", False) and margin:  # MONAI would pad the scan.
            step.refuse("margin", f"{margin} but without allow_smaller")
        step.ignore("mode", "start_coord_key", "end_coord_key")
        (low, high), (start, end) = self.recipe.window, self.recipe.to
        if self.recipe != _UNCHANGED and not (self._is_fixed_window and start <= 0 < end):
            step.refuse_after(self._last_intensity_step)
        self.settings["crop_above"] = low - start / (end - start) * (high - low)  # This scan value has become 0.

    def window(self, step: Component) -> None:
        self._set(step, self._window(step, _rising(step, "a_min", "a_max")))

    def percentiles(self, step: Component) -> None:
        step.require_before(
            self.done, "Spacingd", "CropForegroundd"
        )  # They are measured on all of the scan's own voxels.
        self._require_by_channel(step)
        step.choice("relative", False)
        self._set(step, self._window(step, _rising(step, "lower", "upper"), "percentiles"))

    def normalise(self, step: Component) -> None:
        step.require_dtype()
        if step.left.get("subtrahend") is not None or step.left.get("divisor") is not None:
            self._shift_and_divide(step)
            return
        step.ignore("subtrahend", "divisor")
        self._require_by_channel(step)
        if self._first:
            step.require_before(self.done, "CropForegroundd")
        nonzero = ("nonzero",) if step.take("nonzero") else ()
        if not nonzero and self._is_linear:  # A z-score undoes any scaling before it.
            self.recipe = _UNCHANGED
        self._set(step, Recipe("zscore", words=(*nonzero, *self._first)))

    def stretch(self, step: Component) -> None:
        step.require_dtype()
        step.choice("factor", None)
        self._require_by_channel(step)
        to = _rising(step, "minv", "maxv", (0.0, 1.0))
        if self._first:
            step.require_before(self.done, "CropForegroundd")
            self._set(step, Recipe("window", (0.0, 100.0), ("percentiles", "to"), to))
            return
        if "smooth" in self.recipe.words and "to" in self.recipe.words:  # `to` cannot stand for both ranges.
            step.refuse_after(self._last_intensity_step)
        self._add(step, "stretch", "to")
        self.recipe = replace(self.recipe, to=to)

    def smooth(self, step: Component) -> None:
        if (sigma := step.number("sigma", 1.0)) != STOCK_SIGMA:
            step.refuse("sigma", sigma)
        step.choice("approx", "erf")
        if self._first:
            raise LowmemError("GaussianSmoothd before Spacingd is not supported")
        self._add(step, "smooth")

    def _shift_and_divide(self, step: Component) -> None:
        step.choice("nonzero", False)
        step.ignore("channel_wise")
        mean, deviation = step.number("subtrahend"), step.number("divisor")
        if deviation <= 0:
            step.refuse("divisor", deviation)
        if not self._is_fixed_window:
            self._set(step, Recipe("window", (0.0, 1.0), ("unclipped",)))
        start, end = ((each - mean) / deviation for each in self.recipe.to)
        self.recipe = replace(self.recipe, words=tuple({*self.recipe.words, "to"}), to=(start, end))

    def _window(self, step: Component, window: tuple[float, float], *words: str) -> Recipe:
        step.require_dtype()
        is_clipped = step.take("clip", False)
        if not is_clipped and None in (step.left.get("b_min"), step.left.get("b_max")):  # MONAI then uses neither.
            step.ignore("b_min", "b_max")
        to = _rising(step, "b_min", "b_max", (None, None) if is_clipped else (0.0, 1.0))
        words = (*words, *["unclipped"] * (not is_clipped), *["to"] * (to != (0, 1)), *(() if words else self._first))
        return Recipe("window", window, words, to)

    @property
    def _first(self) -> tuple[str, ...]:
        return ("first",) if self._resamples and "Spacingd" not in self.done else ()

    @property
    def _is_fixed_window(self) -> bool:
        return self.recipe.name == "window" and set(self.recipe.words) <= {"first", "unclipped", "to"}

    @property
    def _is_linear(self) -> bool:
        words = self.recipe.words
        clips = "unclipped" not in words and not ("percentiles" in words and self.recipe.window == (0, 100))
        return "smooth" not in words and "nonzero" not in words and not (self.recipe.name == "window" and clips)

    def _set(self, step: Component, recipe: Recipe) -> None:
        if self.recipe != _UNCHANGED:
            step.refuse_after(self._last_intensity_step)
        self.recipe, self._last_intensity_step = recipe, step.name

    def _add(self, step: Component, *words: str) -> None:
        if {"stretch", words[0]} & set(self.recipe.words):
            step.refuse_after(self._last_intensity_step)
        self.recipe, self._last_intensity_step = (
            replace(self.recipe, words=tuple({*self.recipe.words, *words})),
            step.name,
        )

    def _require_by_channel(self, step: Component) -> None:
        if not step.take("channel_wise", False) and self._channels > 1:
            step.refuse("channel_wise", f"False and {self._channels} channels")


def _rising(step: Component, low: str, high: str, defaults: tuple[Any, Any] = (None, None)) -> tuple[float, float]:
    start, end = step.number(low, defaults[0]), step.number(high, defaults[1])
    return (start, end) if start < end else step.refuse(high, f"{end}, which is not above {low},")


_CONVERSIONS = (
    "AddChanneld",
    "CastToTyped",
    "EnsureChannelFirstd",
    "EnsureTyped",
    "Identityd",
    "ToDeviced",
    "ToTensord",
)
_STEPS: dict[str, Callable[[_Preprocessing, Component], None]] = {
    **dict.fromkeys(_CONVERSIONS, _Preprocessing.convert),
    "LoadImaged": _Preprocessing.load,
    "Orientationd": _Preprocessing.orient,
    "Spacingd": _Preprocessing.resample,
    "CropForegroundd": _Preprocessing.crop,
    "ScaleIntensityRanged": _Preprocessing.window,
    "ScaleIntensityRangePercentilesd": _Preprocessing.percentiles,
    "NormalizeIntensityd": _Preprocessing.normalise,
    "ScaleIntensityd": _Preprocessing.stretch,
    "GaussianSmoothd": _Preprocessing.smooth,
}
