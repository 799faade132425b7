"""A chain of models, each of which starts from the mask of the one before."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lowmem.errors import LowmemError
from lowmem.models.files import read_file
from lowmem.models.loading import file_of, load_model, no_model
from lowmem.models.model import Model
from lowmem.settings import values
from lowmem.settings.layers import setting_name
from lowmem.settings.limits import MOST_STAGES


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class PipelineFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    stages: Annotated[list[str], Field(min_length=2, max_length=MOST_STAGES), BeforeValidator(_names)]
    description: Annotated[str, BeforeValidator(values.text)] = ""
    largest_cc: bool = False  # of the last stage's whole mask


@dataclass(frozen=True)
class Pipeline:
    """Made by `load_pipeline`."""

    name: str
    file: PipelineFile
    stages: tuple[Model, ...]

    @classmethod
    def of(cls, name: str, file: PipelineFile, load: Callable[[str], Model]) -> "Pipeline":
        return cls(name, file, tuple(map(load, file.stages)))

    def with_request(self, request: Mapping[str, Any]) -> "Pipeline":
        return replace(self, stages=tuple(stage.with_request(request) for stage in self.stages))


def refuse_pipeline(model: Model | Pipeline) -> None:
    if isinstance(model, Pipeline):
        raise no_model(model.name, model.file.stages)


def pipeline_file(name_or_file: str, app_dir: Path) -> PipelineFile | None:
    """None for a model."""
    file = file_of(name_or_file, app_dir)
    if file is None or "stages" not in (content := read_file(file)):
        return None
    try:
        return PipelineFile.model_validate(
            {setting_name(key): value for key, value in content.items() if value is not None}
        )
    except ValidationError as error:
        raise LowmemError(
            f"{file}: {error.errors()[0]['loc'][0]} cannot be used like this. A pipeline has 'stages', a list of 2 to "
            f"{MOST_STAGES} models, and may have 'description' and 'largest_cc'."
        ) from error


def load_pipeline(
    name_or_file: str | Path, settings: Mapping[str, Any] | None = None, app_dir: str | Path = "."
) -> Pipeline:
    """As `load_model`, for a file with `stages`, which `segment` takes too. `settings` apply to every stage."""
    file = pipeline_file(str(name_or_file), Path(app_dir).absolute())
    if file is None:
        raise LowmemError(f"{name_or_file} has no 'stages', so it is no pipeline. Use load_model.")
    return Pipeline.of(Path(name_or_file).stem, file, lambda stage: load_model(stage, settings, app_dir))
