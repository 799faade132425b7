"""Describe the served models with their weights and their last training, and serve earlier weights again."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from markupsafe import Markup
from monailabel.interfaces.utils.app import app_instance

from lowmem import LowmemError
from lowmem.cache.keys import file_signature
from lowmem.models.card import in_one_line_or_error
from lowmem.models.catalogue import Summary, summary_of
from lowmem.models.checkpoint import meta_checkpoint
from lowmem.models.imported import ImportedModel
from lowmem.models.model import Model
from lowmem.models.training_summary import StoredScore
from lowmem.reporting.curves import DICE, LOSS, charts_html
from lowmem.reporting.endings import ending_text
from lowmem.reporting.stats import ENDED
from lowmem.training.rollback import is_served, kept_weights, serve_earlier_weights, serve_imported_weights
from lowmem_app.routes.subprocesses import our_trainers
from lowmem_app.tasks.infer import LowmemInferTask

_IMPORTED = "imported"  # This stands for another program's own weights, in the place of a file's name.


@dataclass(frozen=True)
class ModelCard:
    summary: Summary
    score: StoredScore | None = None
    can_train: bool = False
    can_restore: bool = False
    stats: dict[str, Any] = field(default_factory=dict)  # These are of the latest training.
    ending: str = ""
    charts: Markup = field(default_factory=Markup)


@dataclass(frozen=True)
class Version:
    """A version is a set of weights that the model has, or can go back to."""

    key: str
    title: str
    description: str
    is_served: bool


def model_cards(in_training: Collection[str]) -> list[ModelCard]:
    """Describe each model once. DeepEdit has a second task, for the Run button."""
    tasks = (task for task in app_instance()._infers.values() if isinstance(task, LowmemInferTask))
    return [_card(name, task, name in in_training) for name, task in {task.model.name: task for task in tasks}.items()]


def _card(name: str, task: LowmemInferTask, is_in_training: bool) -> ModelCard:
    app, score = app_instance(), None
    try:
        summary = summary_of(name, task.model)
        if (
            name in app._models
            and not task.stages[0].serves_foreign_weights
            and (path := task.stages[0].weights_path())
        ):
            score = meta_checkpoint(path).summary.score
    except (LowmemError, OSError) as error:
        summary = Summary(name, error=str(error))
    card = ModelCard(summary, score, can_train=name in app._trainers, can_restore=name in app._models)
    # The stats that the stock app has left have no stage.
    if not ((trainer := our_trainers().get(name)) and "stage" in (stats := trainer.stats())):
        return card
    if stats["stage"] not in ENDED and not is_in_training:  # Its computer, or its container, is no longer the same.
        stats |= {"stage": "interrupted"}
    return replace(card, stats=stats, ending=ending_text(stats), charts=charts_html(trainer.curves(), (LOSS, DICE)))


def versions(model: Model) -> list[Version]:
    found = []
    for key, path in _kept_files(model).items():
        with suppress(OSError):  # Train has just taken it away.
            title = "Trained, but not published" if path == model.unpublished_path else path.name
            found.append(Version(key, title, in_one_line_or_error(path), is_served(model, path)))
    if isinstance(model, ImportedModel):
        found.append(Version(_IMPORTED, "As imported", "the model's own weights", model.serves_foreign_weights))
    return found


def serve_version(model: str, key: str) -> str:
    """The key chooses among the model's own files, so a request names no path."""
    served = app_instance().model(model)
    if key == _IMPORTED:
        serve_imported_weights(served)
    elif path := _kept_files(served).get(key):
        serve_earlier_weights(served, path)
    else:
        raise HTTPException(404, f"Model {model!r} no longer has those weights. Choose from the list as it is now.")
    return f"{model} is served with those weights now. The ones that they replace are kept."


def _kept_files(model: Model) -> dict[str, Path]:
    """A key changes with its file, since each Train may replace the unpublished weights."""
    paths = (path for path in (model.unpublished_path, *kept_weights(model)) if path.is_file())
    return {file_signature(path): path for path in paths}
