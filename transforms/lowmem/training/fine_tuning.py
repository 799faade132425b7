"""Choose the structures on which an imported model is fine-tuned, where the user has named none."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from lowmem.cache.store import Cache
from lowmem.data.cached_cases import cache_cases
from lowmem.data.cases import Case
from lowmem.devices.process_group import ProcessGroup
from lowmem.models.imported import ImportedModel
from lowmem.models.model import Model
from lowmem.models.structures import spelt_as
from lowmem.reporting.reporter import Reporter
from lowmem.utils.text import list_text

logger = logging.getLogger(__name__)


def with_labelled_structures(model: Model, cases: Sequence[Case], reporter: Reporter, group: ProcessGroup) -> Model:
    """Keep to the structures that the cases hold. Train would unlearn any other, and Run would still offer it."""
    if not isinstance(model, ImportedModel) or model.configured.structures or "labels" in model.stated:
        return model
    every = model if model.serves_foreign_weights else _with_structures(model, model.foreign.defaults["labels"])
    settings = every.training_settings()
    with Cache(settings.cache_dir, settings.cache_limit) as cache:
        cached, _ = cache_cases(
            cases, settings, cache=cache, on_progress=reporter.case_cached, group=group, is_quiet=True
        )
    present = {number for case in cached for number in case.present}
    labelled = [name for name, number in settings.class_numbers.items() if number in present]
    if len(labelled) < len(settings.labels):
        logger.info("Of the structures of %s, the labels hold: %s", model.foreign.name, list_text(labelled) or "none")
    return _with_structures(model, spelt_as(labelled, model.foreign.defaults["labels"]))


def _with_structures(model: ImportedModel, names: Sequence[str]) -> ImportedModel:
    return replace(model, requested=model.requested | {"structures": tuple(names)})
