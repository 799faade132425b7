"""Record the kind of scans that weights were trained on, so that Run can say when a scan is of another kind."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from lowmem.cache.entry import Entry
from lowmem.settings.layers import as_text
from lowmem.settings.recipes import channel_recipes
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.channel_names import modality_named

Bounds = tuple[float, float]  # the least and the most among the scans
_MODALITIES = {"CT": "CT", "MR": "MR", "PT": "PET", "NM": "SPECT", "US": "ultrasound"}
BELOW_MR = -100  # MR has no values this low, and CT has them wherever there is fat or air.
ABOVE_SUV = 100  # Hardly a voxel has this SUV, and all tissue has more Bq/mL.
_AIR = -500  # Only air and lung lie below this.
_UNDERSHOOT = 1 / 20  # Resampling takes an MR's background below zero, by less than this share of its high values.
_SPACING_FACTOR = 2.5
_WIDTH_FACTOR = 4
_USUAL_MM = (0.4, 5.0)
_SHIFT_SHARE = 1 / 3


def is_in_hu(modality: str | None, low: float) -> bool:
    """Tell a CT by its DICOM modality or, if it states none, by its 0.5th percentile."""
    return modality == "CT" if modality else low < BELOW_MR


class Intensities(BaseModel):
    """These are the bounds of one channel. A scan's low and high are its 0.5th and 99.5th percentile."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    low: Bounds
    high: Bounds
    width: Bounds

    def is_far_from(self, low: float, high: float) -> bool:
        width = high - low
        if not self.width[0] / _WIDTH_FACTOR <= width <= self.width[1] * _WIDTH_FACTOR:
            return True
        # Padding or metal moves one end. An offset moves both.
        shift = _SHIFT_SHARE * min(width, self.width[1])
        is_above = low > self.low[1] + shift and high > self.high[1]
        return is_above or (high < self.high[0] - shift and low < self.low[0])


class TrainingRanges(BaseModel):
    """These are the spacings, intensities and modalities of the training scans, as a checkpoint stores them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    spacing: tuple[Bounds, Bounds, Bounds]  # mm, along R, A and S
    channels: tuple[Intensities, ...]
    modalities: tuple[str, ...] = ()  # DICOM's codes, or none unless every scan has stated its own

    @classmethod
    def from_scans(cls, scans: Sequence[Entry]) -> "TrainingRanges":
        def bounds(values: np.ndarray) -> Bounds:
            return float(values.min()), float(values.max())

        channels = [
            Intensities(low=bounds(low), high=bounds(high), width=bounds(high - low))
            for low, high in np.array([scan.ranges for scan in scans]).transpose(1, 2, 0)
        ]
        spacings = np.array([scan.geometry.spacing_mm for scan in scans]).T
        modalities = sorted({scan.modality or "" for scan in scans})
        known = {"spacing": [bounds(along) for along in spacings], "channels": channels}
        return cls.model_validate(known | {"modalities": modalities if all(modalities) else ()})

    @classmethod
    def guessed(cls, settings: ModelSettings) -> "TrainingRanges":
        """Guess the ranges from a model's settings, for weights that store none."""
        spacing = [(mm / 3, mm * 2) for mm in settings.spacing]
        if settings.resampling != "monai":  # Such a model's spacing may be along any axes, or far from its scans'.
            spacing = [(min(*settings.spacing, _USUAL_MM[0]), max(*settings.spacing, _USUAL_MM[1]))] * 3
        any_ct = Intensities(low=(-3100, -800), high=(100, 1000), width=(600, 4000))
        return cls.model_validate({"spacing": spacing, "channels": [any_ct] if settings.modality == "CT" else []})

    def notes_on(self, scan: Entry, settings: ModelSettings) -> list[str]:
        """Return a warning for each way in which `scan` is far from the training scans."""
        notes, spacing = [], scan.geometry.spacing_mm
        least, most = np.array(self.spacing).T
        if (spacing < least / _SPACING_FACTOR).any() or (spacing > most * _SPACING_FACTOR).any():
            notes.append(
                f"The spacing of {scan.source}, {_sizes(spacing)} mm, is far from what the model was trained on "
                f"({_sizes(least)} to {_sizes(most)} mm). Check the mask, and the scan's header."
            )
        if scan.modality in _MODALITIES and (other := self._other_modality(scan.modality, settings)):
            notes.append(
                f"{scan.source} is {_MODALITIES[scan.modality]} by its DICOM tags, and the model is for {other}. "
                "Its mask is very likely wrong. Choose another series or another model."
            )
        for channel, (low, high) in enumerate(scan.ranges):
            name = _channel_text(scan, channel, settings)
            expected = self._missed_range(channel, low, high, settings)
            if not expected and not scan.modality and scan.channels == 1:
                expected = self._missed_air(low, high, settings)
            if expected:
                notes.append(
                    f"The intensities of {name}, {low:.4g} to {high:.4g}, are far from what the model was trained on "
                    f"({expected}). Check the mask. Was the scan rescaled, or is it of another modality?"
                )
        return [*notes, *notes_on_channels(scan, settings)]

    def _other_modality(self, modality: str, settings: ModelSettings) -> str | None:
        """Say which modality the model is for, or return None if that may be `modality`."""
        if stated := self.modalities or tuple(filter(None, [settings.modality])):
            return None if modality in stated else " and ".join(_MODALITIES.get(each, each) for each in stated)
        # NIfTI states no modality, but only a CT's values lie well below zero.
        if self.channels:
            least, most = self.channels[0].low
            is_for_ct, is_not_for_ct = most < BELOW_MR, least >= 0
        else:
            is_for_ct, is_not_for_ct = isinstance(settings.intensity, tuple) and settings.intensity[0] < 0, False
        if modality == "CT":
            return "scans without negative values, such as MR" if is_not_for_ct else None
        return "CT, to judge by its intensities" if is_for_ct else None

    def _missed_range(self, channel: int, low: float, high: float, settings: ModelSettings) -> str | None:
        """Say which intensities the model expects, or return None if `low` to `high` is near them."""
        if channel < len(self.channels):
            seen = self.channels[channel]
            return f"within {seen.low[0]:.4g} to {seen.high[1]:.4g}" if seen.is_far_from(low, high) else None
        if isinstance(window := settings.intensity, tuple):
            is_flattened = min(high, window[1]) - max(low, window[0]) < (window[1] - window[0]) / 20
            return f"the window {as_text(window)}" if is_flattened else None
        return None

    def _missed_air(self, low: float, high: float, settings: ModelSettings) -> str | None:
        """Tell CT from MR by the low values, for a file that states no modality. Their high values are much alike."""
        if self.channels:
            least, most = self.channels[0].low
            is_for_ct, is_for_mr = most < _AIR, least >= BELOW_MR
        else:
            is_for_mr = settings.modality == "MR"
            is_for_ct = not is_for_mr and isinstance(window := settings.intensity, tuple) and window[0] < BELOW_MR / 2
        if is_for_ct and low >= max(BELOW_MR, -_UNDERSHOOT * high):
            return "CT in HU, where fat and air lie well below 0"
        return "scans without values far below 0, such as MR" if is_for_mr and low < _AIR else None


def swapped_channels(scan: Entry, settings: ModelSettings) -> str:
    """Say so if the channel that is named as CT has no air or fat, and a PET or MR channel has."""
    pairs = list(zip(settings.channel_names, scan.ranges, strict=False))
    not_ct = [name for name, (low, _) in pairs if modality_named(name) == "CT" and low >= BELOW_MR]
    is_ct = [name for name, (low, _) in pairs if modality_named(name) in ("PT", "MR") and low < BELOW_MR]
    if not (not_ct and is_ct):
        return ""
    return (
        f"The channels {not_ct[0]} and {is_ct[0]} of {scan.source} seem to be swapped, since only {is_ct[0]} has the "
        "values of a CT. Check the names of its files."
    )


def notes_on_channels(scan: Entry, settings: ModelSettings) -> list[str]:
    """Warn of values that belie the name of their channel. A file does not say what it holds."""
    notes = list(filter(None, [swapped_channels(scan, settings)]))
    recipes = channel_recipes(settings.intensity, scan.channels)
    for channel, (name, (_, high)) in enumerate(zip(settings.channel_names, scan.ranges, strict=False)):
        takes_suv = settings.pet_units == "suv" and modality_named(name) == "PT" and not recipes[channel].ignores_scale
        if takes_suv and high > ABOVE_SUV:
            notes.append(
                f"The values of {_channel_text(scan, channel, settings)} reach {high:.4g}, as in Bq/mL, and the model "
                "takes SUV. Convert the file, or give the DICOM series."
            )
    return notes


def _channel_text(scan: Entry, channel: int, settings: ModelSettings) -> str:
    name = settings.channel_names[channel] if len(settings.channel_names) == scan.channels else channel + 1
    return f"channel {name} of {scan.source}" if scan.channels > 1 else str(scan.source)


def _sizes(spacing: np.ndarray) -> str:
    return "x".join(f"{mm:.3g}" for mm in spacing)
