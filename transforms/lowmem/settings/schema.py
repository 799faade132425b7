"""Declare every setting with its type, its limits and its default, grouped by the code that reads them.

A setting has the same flat name in model files, flags and requests. docs/reference/settings.md says what each means.
"""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from lowmem.settings import limits, sam, values
from lowmem.settings.aliases import read_aliases
from lowmem.settings.labels import read_labels
from lowmem.settings.recipes import Recipes, read_intensity
from lowmem.utils.label_names import name_key

_Spacing = Annotated[float, Field(gt=0, le=limits.WIDEST_SPACING_MM)]
_Side = Annotated[int, Field(gt=0, le=limits.LONGEST_PATCH_SIDE)]
_PatchSize = Annotated[tuple[_Side, ...], BeforeValidator(values.triple), AfterValidator(values.patch_size)]
_CropSide = Annotated[int, Field(ge=0, le=limits.LONGEST_PATCH_SIDE)]
_Zoom = Annotated[float, Field(ge=0, le=limits.WIDEST_SPACING_MM)]
_Axis = Annotated[int, Field(ge=0, le=2)]
_Names = Annotated[tuple[str, ...], BeforeValidator(values.names)]
_Steps = Annotated[int, Field(gt=0, le=limits.MOST_STEPS)]
_Switch = Annotated[bool | Literal["auto"], BeforeValidator(values.switch)]
_Bytes = Annotated[int | None, BeforeValidator(values.byte_size)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSettings(_Frozen):
    """These settings say what the model is. They give weights their meaning, and all but `modality` are stored."""

    labels: Annotated[dict[str, int], BeforeValidator(read_labels)] = {}
    spacing: Annotated[tuple[_Spacing, ...], BeforeValidator(values.triple)] = (1.5, 1.5, 1.5)
    roi_size: _PatchSize = (96, 96, 96)
    intensity: Annotated[Recipes, BeforeValidator(read_intensity)] = "radiology"
    network: Annotated[dict[str, Any], BeforeValidator(values.network)] = {"_target_": "SegResNet", "init_filters": 16}
    modality: Annotated[str, BeforeValidator(values.modality)] = ""
    clicks: Annotated[str, BeforeValidator(values.clicks)] = "none"
    click_sigma: Annotated[float, Field(gt=0, le=32)] = 2.0
    click_shape: Literal["gaussian", "ball", "scan_ball"] = "gaussian"
    axes: Annotated[str, BeforeValidator(values.axes)] = "ras"
    resize: bool = False
    crop: Annotated[tuple[_CropSide, ...], BeforeValidator(values.triple)] = (0, 0, 0)
    resampling: Literal["monai", "nnunet", "none"] = "monai"
    zoom: Annotated[tuple[_Zoom, ...], BeforeValidator(values.triple)] = (0.0, 0.0, 0.0)
    spacing_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.0
    crop_above: float | None = None
    crop_margin: _CropSide = 0
    cascade_channels: Annotated[int, Field(ge=0, le=values.MOST_LABELS)] = 0
    activation: Literal["softmax", "sigmoid"] = "softmax"
    mirror_axes: Annotated[tuple[_Axis, ...], BeforeValidator(values.axis_numbers)] = ()
    channel_names: Annotated[tuple[str, ...], BeforeValidator(values.channel_names)] = ()
    pet_units: Annotated[str, BeforeValidator(lambda value: values.one_of(values.PET_UNITS, value))] = "stored"

    @property
    def is_cropped(self) -> bool:
        """Return whether the network sees a crop around the clicks, in which it tells one object from the rest."""
        return self.clicks in ("object", "centre")

    @property
    def is_resized(self) -> bool:
        """Return whether a crop, or the whole scan, is resized to one patch."""
        return self.resize or self.is_cropped

    @property
    def can_be_automatic(self) -> bool:
        """Return whether Train can choose the spacing, patch size and network. It can for patches along R, A and S."""
        return not self.is_resized and self.axes == "ras" and self.resampling == "monai"

    @property
    def is_class_agnostic(self) -> bool:
        """Return whether the network segments whatever object is clicked, without being told its label."""
        return self.clicks == "object"

    @property
    def classes(self) -> int:
        """Count the classes that a voxel can have, including the background."""
        return 2 if self.is_cropped else len(self.labels) + 1

    @property
    def outputs(self) -> int:
        """Count the network's output channels. Under a sigmoid, the background has none."""
        return self.classes - (self.activation == "sigmoid")

    @property
    def click_channels(self) -> int:
        return {"none": 0, "centre": 1}.get(self.clicks, self.classes)

    @property
    def inputs(self) -> int:
        """Count the network's input channels, which are the scan's, the previous stage's, and the clicks'."""
        return self.channels + self.cascade_channels + self.click_channels

    @property
    def channels(self) -> int:
        """Count the channels that a scan must have."""
        stated = self.network.get("in_channels")
        return stated if isinstance(stated, int) else len(self.channel_names) or 1

    @property
    def class_numbers(self) -> dict[str, int]:
        """Number the labels from 1 in class order, whatever values they declare."""
        return {name: number for number, name in enumerate(self.labels, start=1)}


class ResourceSettings(_Frozen):
    """These settings say which device, and how much of the machine, a job may use."""

    device: Annotated[str, BeforeValidator(values.device)] = "auto"
    all_in_gpu: _Switch = False
    gpu_budget: _Bytes = None
    ram_budget: _Bytes = None
    precision: Annotated[str, BeforeValidator(values.precision)] = "auto"
    cache_dir: Path | None = None
    cache_limit: _Bytes = None
    workers: Annotated[int, Field(ge=0, le=64)] = 2


class RunSettings(ResourceSettings, ModelSettings):
    """These settings say how a model is run on a scan."""

    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.4
    blending: Literal["gaussian", "nnunet", "constant", "none"] = "gaussian"
    padding: Literal["edge", "zero"] = "edge"
    largest_cc: bool = False
    speed: Annotated[str, BeforeValidator(lambda value: values.one_of(values.SPEEDS, value))] = "normal"
    restoring: Literal["logits", "probabilities", "nearest", "nearest_exact", "nearest_float32"] = "logits"
    backend: Annotated[str, BeforeValidator(lambda value: values.one_of(values.BACKENDS, value))] = "auto"
    merged: str = ""
    sw_batch_size: Annotated[int, Field(ge=0, le=limits.LARGEST_BATCH), BeforeValidator(values.count_or_auto)] = 0
    preload: bool = False
    structures: _Names = ()
    folds: Annotated[tuple[str, ...], BeforeValidator(values.folds)] = ()
    ensemble: Annotated[tuple[Path, ...], BeforeValidator(values.names)] = ()
    mirroring: bool = False
    painted: bool = False
    paint_order: _Names = ()
    aliases: Annotated[dict[str, tuple[str, ...]], BeforeValidator(read_aliases)] = {}
    channel_keywords: Annotated[dict[str, str], BeforeValidator(values.channel_keywords)] = {}

    @property
    def mask_labels(self) -> dict[str, int]:
        """Return those of the labels that `structures` asks for, which by default are all."""
        wanted = set(map(name_key, self.structures or self.labels))
        return {name: value for name, value in self.labels.items() if name_key(name) in wanted}

    @property
    def flips(self) -> list[tuple[int, ...]]:
        """List the axes along which a patch is flipped for each of its passes. The first pass flips none."""
        axes = self.mirror_axes if self.mirroring else ()
        if axes and self.speed == "fast":  # The two views that differ most give nearly the whole gain of mirroring.
            return [(), axes]
        return [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]


class TrainSettings(RunSettings):
    """These settings say how a model is trained. They include Run's, since validation is a Run."""

    pretrained: bool = True
    max_epochs: _Steps = 50
    steps_per_epoch: _Steps = 100
    max_minutes: Annotated[float, Field(ge=0)] = 0.0
    batch_size: Annotated[int, Field(gt=0, le=limits.LARGEST_BATCH)] = 1
    augment: bool = True
    mirror: Annotated[str, BeforeValidator(values.mirror_axes)] = ""
    checkpointing: _Switch = "auto"
    learning_rate: Annotated[float, Field(gt=0)] = 0.003
    val_split: Annotated[float, Field(ge=0, lt=1)] = 0.2
    split: Path | None = None
    val_interval: Annotated[int, Field(ge=0, le=limits.MOST_STEPS)] = 0
    early_stop_patience: int = 0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    multi_gpu: bool = False
    tracking_uri: Annotated[str, BeforeValidator(values.tracking_uri)] = ""


class WeightsSettings(_Frozen):
    """These settings say where a model's weights come from until Train has published some."""

    weights: Path | None = None
    use_pretrained_model: bool = True
    pretrained_path: str = "https://github.com/Project-MONAI/MONAILabel/releases/download/pretrained"
    pretrained_file: str = ""
    pretrained_sha256: Annotated[str, BeforeValidator(values.sha256)] = ""


class SamSettings(_Frozen):
    """These settings say which weights SAM 2 has, and how it is shown a scan. Other models pass over them."""

    sam_weights: Annotated[str, BeforeValidator(sam.weights)] = sam.DEFAULT_WEIGHTS
    sam_window: Annotated[str | tuple[float, float], BeforeValidator(sam.window)] = "auto"
    sam_plane: Annotated[str, BeforeValidator(lambda value: values.one_of(sam.PLANES, value))] = "auto"
    sam_direction: Annotated[str, BeforeValidator(lambda value: values.one_of(sam.DIRECTIONS, value))] = "both"
    sam_size: Annotated[int, BeforeValidator(values.count_or_auto), AfterValidator(sam.size)] = 0
    sam_crop: bool = True
    sam_step: Annotated[float, Field(ge=0, le=limits.WIDEST_SPACING_MM)] = 3.0


class Settings(SamSettings, WeightsSettings, TrainSettings):
    """This class has every setting that a model file can state."""

    description: Annotated[str, BeforeValidator(values.text)] = ""


NAMES = tuple(Settings.model_fields)
# Every checkpoint that Train writes stores these.
TRAINED = ("labels", "spacing", "roi_size", "intensity", "network")
# These say how the network is shown a scan, and how its output is read. A checkpoint stores those not at their default.
INPUT_MODE = tuple(name for name in ModelSettings.model_fields if name not in (*TRAINED, "modality"))
# A checkpoint stores these too, for a later Train in which they are `auto`.
RECIPE = ("batch_size", "learning_rate")
# A training run's report and trackers show these.
RECORDED = (*TRAINED, *RECIPE, "max_epochs", "steps_per_epoch", "max_minutes", "augment", "mirror", "seed")
# These may be `AUTO` in a layer. Train then chooses them from the data and the machine.
AUTOMATIC = ("spacing", "roi_size", "intensity", "network", *RECIPE, "workers")
AUTO = "auto"
# A request never chooses code, weights or a path, nor what the classes are.
_LOCATIONS = ("sam_weights", "cache_dir", "cache_limit", "tracking_uri", "ensemble", "split")
NOT_BY_REQUEST = ("labels", "aliases", "merged", "network", *INPUT_MODE, *WeightsSettings.model_fields, *_LOCATIONS)
