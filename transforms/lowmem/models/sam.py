"""Describe SAM 2 as a model. It segments whatever a prompt points to, and can neither be trained nor run without."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from lowmem.errors import LowmemError
from lowmem.models.model import Model
from lowmem.models.sam_weights import fetch_weights, find_weights
from lowmem.settings.layers import Layer, merge, resolve
from lowmem.settings.sam import SIZES, STOCK
from lowmem.settings.schema import ModelSettings, Settings

UNNAMED = "foreground"  # This is the label of an object that the user has not named.
LICENCE = "Apache-2.0"
CREDIT = "SAM 2 is by Meta: Ravi et al., SAM 2: Segment Anything in Images and Videos, arXiv:2408.00714 (2024)."
_DESCRIPTIONS = {
    "sam_2d": "Any structure in one slice, from clicks or a box (SAM 2)",
    "sam_3d": "Any structure in three dimensions, from clicks or a box (SAM 2)",
}
# SAM 2 has learnt from the largest size, which suits a single slice best. Half of it takes a fifth of the time.
_SIZE_IN_3D = 512
# These would say how a network of ours is shown a scan, so a user who states one expects an effect that it lacks.
_NOT_OF_SAM = (*(name for name in ModelSettings.model_fields if name not in ("labels", "modality")), "merged")


@dataclass(frozen=True)
class SamModel(Model):
    """This model's weights are the setting `sam_weights`, unless `weights` or `chosen_weights` name a file."""

    is_3d: bool = True

    is_trainable = False

    @classmethod
    def of(cls, name: str, base: str, stated: Layer, app_dir: Path) -> "SamModel":
        """Make the model `name`, which is or extends `base`."""
        if foreign := [key for key in stated if key in _NOT_OF_SAM]:
            advice = " Set 'sam_window' instead." if "intensity" in foreign else ""
            raise LowmemError(f"Model {name!r} is SAM 2, which has no setting {foreign[0]!r}.{advice}")
        inherited = {"labels": {UNNAMED: 1}, "clicks": "object", "description": _DESCRIPTIONS[base]}
        return cls(name, app_dir / "model", inherited, stated, False, {}, is_3d=base == "sam_3d")

    @property
    def source(self) -> str:
        """Return the path or the name on the hub of the weights."""
        return str(self.chosen_weights or self.configured.weights or self.configured.sam_weights)

    @property
    def image_size(self) -> int:
        """Return the pixels along each side of the images that the network is shown."""
        settings = self.run_settings()
        return settings.sam_size or (_SIZE_IN_3D if self.is_3d and settings.sam_window != STOCK else SIZES[-1])

    def with_weights(self, file: str | Path) -> "SamModel":
        if not (path := Path(file).expanduser().absolute()).exists():
            raise LowmemError(f"There is no weights file {path}.")
        return replace(self, chosen_weights=path)

    def weights_path(self) -> Path | None:
        return find_weights(self.source)

    def served_path(self) -> Path:
        return fetch_weights(self.source)

    def run_settings(self) -> Settings:
        requested = {name: value for name, value in self.requested.items() if name not in _NOT_OF_SAM}
        return resolve(merge(self.inherited, self.stated, requested), {"all_in_gpu": False, "structures": ()})

    def training_settings(self) -> NoReturn:
        self.served()

    def served(self) -> NoReturn:
        raise LowmemError(
            f"Model {self.name!r} is SAM 2, which only segments what clicks or a box point to. Use it to make labels, "
            "and train another model on those."
        )
