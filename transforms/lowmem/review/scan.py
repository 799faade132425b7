"""Open a scan for review, and describe how it is to be shown."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lowmem.cache.entry import Entry
from lowmem.cache.keys import file_signature
from lowmem.cache.store import Cache
from lowmem.models.training_ranges import is_in_hu
from lowmem.review.slices import PLANES, Plane
from lowmem.settings.sam import WINDOWS
from lowmem.volumes.dicom.suv import SUV
from lowmem.volumes.geometry import whole
from lowmem.volumes.scans import open_scan
from lowmem.volumes.volume import Volume, no_orientation_note

_OBLIQUE_DEGREES = 1
_SUV_WINDOWS = {"SUV 0 to 5": (0.0, 5.0), "SUV 0 to 10": (0.0, 10.0)}


@dataclass(frozen=True)
class ShownScan:
    """A shown scan is one version of a scan's files, in the cache. It holds no voxels."""

    volume: Volume
    entry: Entry
    signature: str

    @classmethod
    def open(cls, path: Path, cache: Cache) -> "ShownScan":
        volume = open_scan(path)
        signature = file_signature(*volume.files)  # It is taken first, so that any later change shows.
        return cls(volume, cache.scan_of(volume), signature)

    def is_still(self, path: Path) -> bool:
        """Tell whether `path` gives this very scan now. A DICOM series may have gained slices."""
        return file_signature(*open_scan(path).files) == self.signature

    @property
    def oblique_degrees(self) -> float:
        """Return the largest angle between an axis of the scan and the patient's axis that is nearest to it."""
        return math.degrees(math.acos(min(np.diag(self.entry.geometry.directions).min(), 1)))

    def notes(self) -> list[str]:
        notes = list(self.entry.notes)
        if self.oblique_degrees >= _OBLIQUE_DEGREES:
            notes.append(
                f"The scan is oblique, by up to {self.oblique_degrees:.0f}°. The planes follow its own voxels, and "
                "the markers name the nearest sides of the patient."
            )
        return notes

    def description(self) -> dict[str, Any]:
        """Return all that it takes to draw the slices, as JSON. Whatever has three values has them in RAS order."""
        entry, grid = self.entry, self.entry.geometry
        planes = [Plane(name, grid) for name in PLANES]
        return {
            "shape": grid.shape,
            "spacing_mm": grid.spacing_mm.tolist(),
            # Slices are numbered for the user as in the file.
            "is_reversed": [is_flipped for _, is_flipped in sorted(self.volume.geometry.ras_axes)],
            "dtype": entry.read(whole((1, 1, 1))).dtype.name,
            "slope": entry.slope,
            "intercept": entry.intercept,
            "modality": entry.modality or "",
            "channels": [self._channel(number) for number in range(entry.channels)],
            "planes": {each.name: {"axes": each.axes, "steps": each.steps, "sides": each.sides} for each in planes},
            "has_orientation": no_orientation_note(self.volume.path) not in self.volume.notes,
            "notes": self.notes(),
        }

    def _channel(self, number: int) -> dict[str, Any]:
        """Describe a channel with its windows, of which the first is the default."""
        (low, high), unit, names = self.entry.ranges[number], self.volume.units[number], self.volume.channel_names
        windows = {"Percentiles": (low, high if high > low else low + 1)}
        if is_in_hu(self.entry.modality, low):
            unit, windows = "HU", {name.replace("_", " ").capitalize(): hu for name, hu in WINDOWS.items()} | windows
        elif unit == SUV:
            windows |= _SUV_WINDOWS
        return {
            "name": names[number] if names else f"Channel {number + 1}",
            "unit": unit,
            "windows": [{"name": name, "low": low, "high": high} for name, (low, high) in windows.items()],
        }
