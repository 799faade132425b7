"""Declare every setting with its type, its limits and its default, in one class for each group of users.

A setting has the same flat name in model files, flags and requests. docs/reference/settings.md says what each means.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from lowmem.settings import limits, values
from lowmem.settings.labels import read_labels

_Positive = Annotated[float, Field(gt=0)]
_Spacing = Annotated[float, Field(gt=0, le=limits.WIDEST_SPACING_MM)]
_Side = Annotated[int, Field(gt=0, le=limits.LONGEST_WINDOW_SIDE)]
_CropSide = Annotated[int, Field(ge=0, le=limits.LONGEST_WINDOW_SIDE)]
_Steps = Annotated[int, Field(gt=0, le=limits.MOST_STEPS)]
_Text = Annotated[str, BeforeValidator(values.text)]
_Switch = Annotated[bool | Literal["auto"], BeforeValidator(values.switch)]
_Bytes = Annotated[int | None, BeforeValidator(values.byte_size)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSettings(_Frozen):
    """These settings say what the model is. They give weights their meaning, and `TRAINED` and `INPUT_MODE` name
    those that are stored with them.
    """

    labels: Annotated[dict[str, int], BeforeValidator(read_labels)] = {}
    spacing: Annotated[tuple[_Spacing, ...], BeforeValidator(values.triple)] = (1.5, 1.5, 1.5)
    roi_size: Annotated[tuple[_Side, ...], BeforeValidator(values.triple), AfterValidator(values.window)] = (96, 96, 96)
    intensity: Annotated[str | tuple[float, float], BeforeValidator(values.intensity)] = "radiology"
    network: Annotated[dict[str, Any], BeforeValidator(values.network)] = {"_target_": "SegResNet", "init_filters": 16}
    modality: Annotated[str, BeforeValidator(values.modality)] = ""
    clicks: Annotated[str, BeforeValidator(values.clicks)] = "none"
    click_sigma: Annotated[float, Field(gt=0, le=32)] = 2.0
    click_shape: Literal["gaussian", "ball", "scan_ball"] = "gaussian"
    axes: Literal["ras", "file", "slices"] = "ras"
    resize: bool = False
    crop: Annotated[tuple[_CropSide, ...], BeforeValidator(values.triple)] = (0, 0, 0)

    @property
    def is_cropped(self) -> bool:
        """Whether the network sees a crop around the clicks, in which it tells one object from the rest."""
        return self.clicks in ("object", "centre")

    @property
    def is_resized(self) -> bool:
        """Whether a crop or the whole scan is made to fit one window."""
        return self.resize or self.is_cropped

    @property
    def is_class_agnostic(self) -> bool:
        """The network segments whatever object is clicked, and is told no label."""
        return self.clicks == "object"

    @property
    def classes(self) -> int:
        """Of the network, with the background."""
        return 2 if self.is_cropped else len(self.labels) + 1

    @property
    def click_channels(self) -> int:
        return {"none": 0, "centre": 1}.get(self.clicks, self.classes)

    @property
    def inputs(self) -> int:
        """The network's channels: the scan's, then those of the clicks."""
        return self.channels + self.click_channels

    @property
    def channels(self) -> int:
        """Of the scans."""
        stated = self.network.get("in_channels")
        return stated if isinstance(stated, int) else 1

    @property
    def class_numbers(self) -> dict[str, int]:
        """The labels numbered from 1 in class order, whatever values they declare."""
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


class RunSettings(ModelSettings, ResourceSettings):
    """These settings say how a model is run on a scan."""

    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.4
    blending: Literal["gaussian", "constant", "none"] = "gaussian"
    padding: Literal["edge", "zero"] = "edge"
    largest_cc: bool = False
    speed: Annotated[str, BeforeValidator(values.speed)] = "normal"
    restoring: Literal["logits", "nearest"] = "logits"
    merged: str = ""
    sw_batch_size: Annotated[int, Field(ge=0, le=limits.LARGEST_BATCH), BeforeValidator(values.count_or_auto)] = 0
    preload: bool = False

    @property
    def stretches_labels(self) -> bool:
        """Whether the argmax, and `largest_cc` with it, is taken on the network's grid and not on the scan's."""
        return self.is_cropped or (self.restoring == "nearest" and not self.resize)


class TrainSettings(RunSettings):
    """These settings say how a model is trained. They include Run's, since validation is a Run."""

    pretrained: bool = True
    max_epochs: _Steps = 50
    steps_per_epoch: _Steps = 100
    max_minutes: Annotated[float, Field(ge=0)] = 0.0
    batch_size: Annotated[int, Field(gt=0, le=limits.LARGEST_BATCH)] = 1
    augment: bool = True
    mirror: Annotated[str, BeforeValidator(values.axes)] = ""
    checkpointing: _Switch = "auto"
    learning_rate: _Positive = 0.003
    val_split: Annotated[float, Field(ge=0, lt=1)] = 0.2
    val_interval: Annotated[int, Field(ge=0, le=limits.MOST_STEPS)] = 0
    early_stop_patience: int = 0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    multi_gpu: bool = False
    tracking_uri: Annotated[str, BeforeValidator(values.tracking_uri)] = ""


class Settings(TrainSettings):
    """A model file can state all of the above, a description, and where the first weights come from."""

    description: _Text = ""
    weights: Path | None = None
    use_pretrained_model: bool = True
    pretrained_path: str = "https://github.com/Project-MONAI/MONAILabel/releases/download/pretrained"
    pretrained_file: str = ""
    pretrained_sha256: Annotated[str, BeforeValidator(values.sha256)] = ""


NAMES = tuple(Settings.model_fields)
# What gives weights their meaning. Our checkpoints carry these.
TRAINED = ("labels", "spacing", "roi_size", "intensity", "network")
# So does how the network is shown a scan and clicks. It is stored only where it is not the default.
INPUT_MODE = ("clicks", "click_sigma", "click_shape", "axes", "resize", "crop")
# Checkpoints carry these too, for a later Train that is left to choose them.
RECIPE = ("batch_size", "learning_rate")
# What a run's report and trackers show of it.
RECORDED = (
    *TRAINED,
    "batch_size",
    "learning_rate",
    "max_epochs",
    "steps_per_epoch",
    "max_minutes",
    "augment",
    "mirror",
    "seed",
)
# What Train can choose from the data and the machine. A layer holds `AUTO` for those that are left to it.
AUTOMATIC = ("spacing", "roi_size", "intensity", "network", *RECIPE, "workers")
AUTO = "auto"
# A request never chooses code, weights or a path, nor what the classes are.
NOT_BY_REQUEST = (
    "labels",
    "network",
    "weights",
    "use_pretrained_model",
    "pretrained_path",
    "pretrained_file",
    "pretrained_sha256",
    "cache_dir",
    "cache_limit",
    "tracking_uri",
    "merged",
    *INPUT_MODE,
)
