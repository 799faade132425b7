"""Load a pipeline, which is a chain of models that each start from the mask of the one before."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lowmem.errors import LowmemError
from lowmem.models.files import read_file
from lowmem.models.loading import file_of, load_model, pipeline_is_no_model
from lowmem.models.model import Model
from lowmem.models.sam import SamModel
from lowmem.settings import values
from lowmem.settings.layers import setting_name
from lowmem.settings.limits import MOST_STAGES


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class PipelineFile(BaseModel):
    """These are the keys of a pipeline's YAML file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    stages: Annotated[list[str], Field(min_length=2, max_length=MOST_STAGES), BeforeValidator(_split_names)]
    description: Annotated[str, BeforeValidator(values.text)] = ""
    largest_cc: bool = False  # It applies to the last stage's whole mask.


@dataclass(frozen=True)
class Pipeline:
    """A pipeline holds a loaded model for each of its stages. `load_pipeline` makes one."""

    name: str
    file: PipelineFile
    stages: tuple[Model, ...]

    @classmethod
    def of(cls, name: str, file: PipelineFile, load: Callable[[str], Model]) -> "Pipeline":
        stages = tuple(map(load, file.stages))
        if prompted := [stage.name for stage in stages if isinstance(stage, SamModel)]:
            raise LowmemError(f"{prompted[0]} is SAM 2, which cannot be a stage of the pipeline {name}. Run it alone.")
        return cls(name, file, stages)

    def with_request(self, request: Mapping[str, Any]) -> "Pipeline":
        return replace(self, stages=tuple(stage.with_request(request) for stage in self.stages))


def stages_of(model: Model | Pipeline) -> tuple[Model, ...]:
    return model.stages if isinstance(model, Pipeline) else (model,)


def refuse_pipeline(model: Model | Pipeline) -> None:
    if isinstance(model, Pipeline):
        raise pipeline_is_no_model(model.name, model.file.stages)


def pipeline_file(name_or_file: str, app_dir: Path) -> PipelineFile | None:
    """Read the pipeline of this name or path. Return None if it is a single model."""
    file = file_of(name_or_file, app_dir)
    if file is None or "stages" not in (content := read_file(file)):
        return None
    stated = {setting_name(key): value for key, value in content.items() if value is not None}
    try:
        return PipelineFile.model_validate(stated)
    except ValidationError as error:
        raise LowmemError(
            f"{file}: {error.errors()[0]['loc'][0]} cannot be used like this. A pipeline has 'stages', a list of 2 to "
            f"{MOST_STAGES} models, and may have 'description' and 'largest_cc'."
        ) from error


def load_pipeline(
    name_or_file: str | Path, settings: Mapping[str, Any] | None = None, app_dir: str | Path = "."
) -> Pipeline:
    """Load a file with `stages` for `segment`. The arguments are `load_model`'s, and `settings` go to every stage."""
    file = pipeline_file(str(name_or_file), Path(app_dir).absolute())
    if file is None:
        raise LowmemError(f"{name_or_file} has no 'stages', so it is no pipeline. Use load_model.")
    return Pipeline.of(Path(name_or_file).stem, file, lambda stage: load_model(stage, settings, app_dir))
