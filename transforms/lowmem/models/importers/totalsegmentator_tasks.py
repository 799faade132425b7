"""Read the table of TotalSegmentator's tasks, which is totalsegmentator.yaml."""

import functools
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict


def _flattened(names: list[Any]) -> list[str]:
    return [name for item in names for name in (item if isinstance(item, list) else [item])]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Network(_Frozen):
    """A network is one of nnU-Net's data sets, and is downloaded as RELEASE/FOLDER.zip."""

    folder: str
    release: str
    megabytes: int = 0  # This is the size of the zip as others have reported it, or 0 if it is unknown.
    is_peripheral: bool = False  # It has small structures far from its large ones, which a coarse model could miss.
    # These have the network's values from 1 on. Any further values only served its training.
    structures: Annotated[tuple[str, ...], BeforeValidator(_flattened)]


class Task(_Frozen):
    """A task's mask numbers the structures of all its networks from 1 on."""

    description: str
    modality: str = "CT"
    licence: str = "Apache-2.0"
    networks: tuple[Network, ...]
    trainer: str = "nnUNetTrainer"
    configuration: str = "3d_fullres"
    folds: tuple[str, ...] = ("0",)  # If there are none, all that exist are run.
    zoom: float | tuple[float, float, float] = 0.0
    overlap: float = 0.5
    cropped_by: str = ""  # This task finds the region.
    cropped_to: tuple[str, ...] = ()  # If there are none, the region is that of the setting `structures`.
    # TotalSegmentator's table has other margins, but it uses them only for a task that names its own coarse model.
    margin_mm: float = 20.0

    @property
    def structures(self) -> list[str]:
        return [name for network in self.networks for name in network.structures]

    @property
    def results_folder(self) -> str:
        return f"{self.trainer}__nnUNetPlans__{self.configuration}"


class Table(_Frozen):
    tasks: dict[str, Task]
    left_out: dict[str, tuple[str, ...]]  # Each reason has the tasks to which it applies.


@functools.cache
def table() -> Table:
    return Table.model_validate(yaml.safe_load(Path(__file__).with_name("totalsegmentator.yaml").read_bytes()))
