"""Hold the weights that Run uses, with their settings."""

from collections.abc import Iterator
from dataclasses import dataclass

from lowmem.cache.entry import Entry
from lowmem.models.checkpoint import Checkpoint
from lowmem.models.training_ranges import TrainingRanges
from lowmem.preprocessing.zoom import notes_on_zoom
from lowmem.settings.schema import Settings


@dataclass(frozen=True)
class Served:
    """These are the weights that Run uses, the settings to run them with, and warnings about them for the user."""

    settings: Settings
    checkpoint: Checkpoint
    notes: list[str]
    parts: tuple["Served", ...] = ()  # If there are any, they are run in place of `checkpoint`, and merged by name.
    previous_stage: "Served | None" = None  # The network is also shown this one's mask.
    coarse: "Served | None" = None  # The scan is cropped to the box around the `structures` that this one finds.
    margin_mm: float = 0.0  # That box, or those of the `scout`, are grown by this much.
    scout: "Served | None" = None  # To save time, each part is kept to its share of the `structures` that this finds.

    def networks(self) -> Iterator["Served"]:
        """Yield every network that a Run needs, in the order in which they run."""
        for before in filter(None, (self.coarse, self.scout, self.previous_stage)):
            yield from before.networks()
        for part in self.parts:
            yield from part.networks()
        if not self.parts:
            yield self

    def notes_on(self, scan: Entry) -> list[str]:
        """Return a warning for each way in which `scan` is unlike the scans that the weights were trained on."""
        ranges = self.checkpoint.training_ranges or TrainingRanges.guessed(self.settings)
        return [*notes_on_zoom(scan, self.settings), *ranges.notes_on(scan, self.settings)]
