"""Define the part of a run's record that `resume.pt` stores, so that a resumed run goes on with the same curves."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field


class Overlay(BaseModel):
    """An overlay is a picture of one of the worst cases, cut through the label that `focus` names."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    case: str
    focus: str
    png: bytes
    class_numbers: dict[str, int] = {}  # of the labels in it; empty if an earlier release has painted their legend


class Epoch(BaseModel):
    """An epoch has Dice scores, on the held-out cases, only if it ended with a validation."""

    step: int  # the last step of the epoch
    loss: float
    learning_rate: float
    dice: float | None = None
    by_label: dict[str, float] = {}


class Best(BaseModel):
    """The run's best weights had these scores on the held-out cases."""

    epoch: int
    dice: float
    by_label: dict[str, float]
    by_case: dict[str, dict[str, float]]
    overlays: list[Overlay]


class History(BaseModel):
    """The history says how far a run has come. The names of its fields are stored keys."""

    run: str = Field(default_factory=lambda: f"{datetime.now():%Y-%m-%d_%H%M%S_%f}")
    steps: int = 0
    seconds: float = 0.0  # the time on the schedule's clock, which counts steps and validations
    step_seconds: float = 0.0
    waiting_seconds: float = 0.0  # the part of `step_seconds` in which the network had no batch
    losses: list[float] = []  # one for each step of the epoch that is under way
    epochs: list[Epoch] = []
    validated: int = 0  # the number of the last epoch that was validated
    stale: int = 0  # the number of validations since the best one
    best: Best | None = None
    held_out: str = ""  # a digest of the cases that `best` was scored on
    published: bool = False
    trained_on: set[str] = set()  # digests of the training scans, including those of the starting weights
    mlflow_run: str = ""

    @property
    def data_wait_share(self) -> float:
        return self.waiting_seconds / self.step_seconds if self.step_seconds else 0.0
