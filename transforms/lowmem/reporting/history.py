"""How far a run has come. It is stored with the optimiser, so that a resumed run goes on with the same curves."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field


class Overlay(BaseModel):
    """One of the worst cases, cut through the label that `focus` names."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    case: str
    focus: str
    png: bytes


class Epoch(BaseModel):
    step: int  # its last
    loss: float
    learning_rate: float
    dice: float | None = None  # held out
    by_label: dict[str, float] = {}


class Best(BaseModel):
    """The scores of the run's best weights."""

    epoch: int
    dice: float
    by_label: dict[str, float]
    by_case: dict[str, dict[str, float]]
    overlays: list[Overlay]


class History(BaseModel):
    run: str = Field(default_factory=lambda: f"{datetime.now():%Y-%m-%d_%H%M%S_%f}")
    steps: int = 0
    seconds: float = 0.0  # of the schedule: steps and validations
    step_seconds: float = 0.0
    waiting_seconds: float = 0.0  # the part of those in which the network had no batch
    losses: list[float] = []  # of the epoch that is under way
    epochs: list[Epoch] = []
    validated: int = 0  # the last epoch that was
    stale: int = 0  # validations since the best
    best: Best | None = None
    held_out: str = ""  # a digest of the cases that `best` was scored on
    published: bool = False
    trained_on: set[str] = set()  # digests of the scans, with those of the weights that the run began with
    mlflow_run: str = ""

    @property
    def data_wait_share(self) -> float:
        return self.waiting_seconds / self.step_seconds if self.step_seconds else 0.0
