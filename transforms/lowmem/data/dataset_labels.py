"""Give a model that states no labels those of the data set that it is trained on."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from lowmem.data.cases import Case, datasets_of
from lowmem.models.model import Model
from lowmem.settings.layers import parse_layer
from lowmem.settings.schema import AUTO, AUTOMATIC
from lowmem.utils.label_names import name_key
from lowmem.utils.text import list_text

logger = logging.getLogger(__name__)


def dataset_labels(cases: Sequence[Case]) -> dict[str, int]:
    """Return the labels that the cases' data set names, if any. The labels of joined data sets are numbered anew."""
    per_set = [dataset.as_model_labels() for dataset in datasets_of(cases)]
    names = {name_key(name): name for labels in per_set for name in labels}
    return per_set[0] if len(per_set) == 1 else {name: value for value, name in enumerate(names.values(), start=1)}


def with_dataset_labels(cases: Sequence[Case], model: Model) -> Model:
    """Return the model as if a model file listed just the data set's labels, so that Train chooses the rest.

    Regions overlap, so they give a model with a sigmoid.
    A model stays as it is if it has a file, states its labels, or has weights with other labels.
    """
    if not model.is_new_name or "labels" in model.stated:
        return model
    known = model.training_settings().labels if model.weights_path() else None
    if not (labels := dataset_labels(cases)) or (known and list(known) != list(labels)):
        return model
    source = datasets_of(cases)[0].source
    logger.info("The labels are those of %s: %s", source, list_text(labels))
    has_regions = any(dataset.regions for dataset in datasets_of(cases))
    implied = {"labels": labels} | ({"activation": "sigmoid"} if has_regions else {})
    inherited, settings = model.inherited | parse_layer(implied, str(source), source), model.configured
    if model.stated.get("network", AUTO) == AUTO and settings.can_be_automatic:
        inherited |= dict.fromkeys(AUTOMATIC, AUTO)
    return replace(model, inherited=inherited)
