"""Say which models can run, and what each is. Nothing is downloaded."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models import files, sam
from lowmem.models.card import model_card
from lowmem.models.checkpoint import meta_checkpoint
from lowmem.models.foreign import ForeignModel, Part
from lowmem.models.imported import ImportedModel
from lowmem.models.importers import auto3dseg, bundle, totalsegmentator
from lowmem.models.loading import load_model
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline, load_pipeline, pipeline_file, stages_of
from lowmem.models.sam import SamModel
from lowmem.models.sources import STOCK
from lowmem.settings.layers import resolve
from lowmem.settings.sam import MODELS as SAM_MODELS
from lowmem.settings.schema import Settings

# These are the states of a model's weights. A pipeline has the first one that any of its stages has.
UNTRAINED, NOT_DOWNLOADED, TRAINED, DOWNLOADED = _STATES = ("untrained", "not downloaded", "trained", "downloaded")


@dataclass(frozen=True)
class Summary:
    """A summary has None or an empty text for whatever is not known."""

    name: str  # This names the model in a command.
    description: str = ""
    modality: str = ""
    structures: dict[str, int] = field(default_factory=dict)
    licence: str = ""
    credit: str = ""
    weights: str = ""  # This is one of the states above.
    files: tuple[Path, ...] = ()
    bytes: int | None = (
        None  # This is the size of `files` or, if the weights are not downloaded, roughly the download's.
    )
    error: str = ""  # It says why the model cannot be loaded.
    card: dict[str, str] = field(default_factory=dict)  # An exported file has these texts, by their titles.


def summaries(settings: Mapping[str, Any], app_dir: Path) -> list[Summary]:
    """Describe every model that is built in, is in the app's folders, or has been installed by another program."""
    described = [*files.known_files(app_dir), *SAM_MODELS, *totalsegmentator.names()]
    installed = [str(source) for importer in (bundle, auto3dseg) for source in importer.installed(app_dir)]
    found = [_summary_or_error(name, settings, app_dir) for name in dict.fromkeys([*described, *installed])]
    taken = {file for each in found for file in each.files}
    for file in sorted((app_dir / "model").glob("[!.]*.pt")):
        if file not in taken and file.stem not in described and not file.name.startswith("pretrained_"):
            # Weights of a new name, or of a model that was fine-tuned from a path, store all of their settings.
            found.append(_summary_or_error(file.name, settings, app_dir))
    return found


def _summary_or_error(name: str, settings: Mapping[str, Any], app_dir: Path) -> Summary:
    try:
        return summary(name, settings, app_dir)
    except (LowmemError, OSError) as error:
        return Summary(name, error=str(error))


def stages(name: str, settings: Mapping[str, Any], app_dir: Path) -> tuple[Model, ...]:
    """Return the stages of a pipeline, or the one model of this name or path."""
    return stages_of(_loaded(name, settings, app_dir))


def _loaded(name: str, settings: Mapping[str, Any], app_dir: Path) -> Model | Pipeline:
    return (load_pipeline if pipeline_file(name, app_dir) else load_model)(name, settings, app_dir)


def summary(name: str, settings: Mapping[str, Any], app_dir: Path) -> Summary:
    return summary_of(name, _loaded(name, settings, app_dir))


def summary_of(name: str, model: Model | Pipeline) -> Summary:
    each = [_of_model(name, stage) for stage in stages_of(model)]
    return replace(_joined(each), description=model.file.description) if isinstance(model, Pipeline) else each[0]


def _of_model(name: str, model: Model) -> Summary:
    settings, path = model.run_settings(), model.weights_path()
    if isinstance(model, SamModel):  # Weights of others have terms of their own.
        licence = sam.LICENCE if model.source.startswith("facebook/sam2") else ""
        own = Summary(name, settings.description, licence=licence, credit=sam.CREDIT, weights=NOT_DOWNLOADED)
        return _with_files(own, DOWNLOADED, [path]) if path else own
    if model.is_new_name and not (path or "labels" in model.stated):
        raise LowmemError(f"There is no model {name!r}. 'lowmem models' lists those that there are.")
    structures = {settings.merged: 1} if settings.merged else settings.mask_labels
    own = Summary(name, settings.description, settings.modality, structures)
    if isinstance(model, ImportedModel):  # Its terms also hold for weights that are fine-tuned from it.
        own = replace(own, licence=model.foreign.licence, credit=model.foreign.credit)
        if model.serves_foreign_weights and not model.configured.weights:
            return _joined(list(_of_imported(own, model.foreign, model.settings_for_importer())))
    is_downloadable = bool(settings.pretrained_file) and path in (None, model.pretrained_path)
    if is_downloadable and model.is_builtin:
        own = replace(own, licence=STOCK.licence, credit=STOCK.credit)
    if path is None:
        return replace(own, weights=NOT_DOWNLOADED if is_downloadable else UNTRAINED)
    with suppress(LowmemError, OSError):  # A fault in the weights is reported when they are used.
        if (weights := meta_checkpoint(path)).exported_by:
            licences = dict.fromkeys(source.licence for source in weights.summary.sources or () if source.licence)
            own = replace(own, card=model_card(weights), licence=own.licence or ", ".join(licences))
    return _with_files(own, DOWNLOADED if is_downloadable else TRAINED, [path])


def _of_imported(own: Summary, imported: ForeignModel, settings: Settings) -> Iterator[Summary]:
    """Yield `own` with the weights of each coarse model that it needs, and then with its own."""
    if region := imported.region(settings):
        yield from _of_imported(own, region.model, resolve(region.model.defaults))
    if parts := imported.parts(settings):
        yield _with_files(own, DOWNLOADED, [file for part in parts for file in _files_of(part)])
    else:
        yield replace(own, weights=NOT_DOWNLOADED, bytes=imported.download_bytes or None)


def _files_of(part: Part) -> list[Path]:
    return [*(_files_of(part.previous_stage) if part.previous_stage else ()), *part.files]


def _with_files(own: Summary, state: str, paths: list[Path]) -> Summary:
    return replace(own, weights=state, files=tuple(paths), bytes=sum(path.stat().st_size for path in paths))


def _joined(each: list[Summary]) -> Summary:
    """Return the last of models that run one after the other, with the weights of them all."""
    state = min((one.weights for one in each), key=_STATES.index)
    sizes = [one.bytes or 0 for one in each if state != NOT_DOWNLOADED or one.weights == state]
    paths = tuple(file for one in each for file in one.files)
    return replace(each[-1], weights=state, files=paths, bytes=sum(sizes) if all(sizes) else None)
