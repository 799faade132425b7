"""A model that states no labels takes those of its data set."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from lowmem.data.cases import Case, datasets_of
from lowmem.models.model import Model
from lowmem.settings.layers import parse_layer
from lowmem.settings.schema import AUTO, AUTOMATIC
from lowmem.utils.label_names import name_key
from lowmem.volumes.labels import listing

logger = logging.getLogger(__name__)


def dataset_labels(cases: Sequence[Case]) -> dict[str, int]:
    """Empty if the cases come with no names. Those of data sets that a caller has joined are numbered anew."""
    each = [dataset.own_labels() for dataset in datasets_of(cases)]
    names = {name_key(name): name for labels in each for name in labels}
    return each[0] if len(each) == 1 else {name: value for value, name in enumerate(names.values(), start=1)}


def with_labels_of(cases: Sequence[Case], model: Model) -> Model:
    """A new name becomes what a model file with just the data set's labels would be: Train chooses the rest.

    Weights that it has already keep their own labels.
    """
    if not model.is_new_name or "labels" in model.stated:
        return model
    known = model.training_settings().labels if model.weights_path() else None
    if known and any(dataset.regions for dataset in datasets_of(cases)):
        return model
    if not (labels := dataset_labels(cases)) or (known and list(known) != list(labels)):
        return model
    source = datasets_of(cases)[0].source
    logger.info("The labels are those of %s: %s", source, listing(labels))
    inherited, settings = model.inherited | parse_layer({"labels": labels}, str(source), source), model.configured
    if model.stated.get("network", AUTO) == AUTO and not settings.is_resized and settings.axes == "ras":
        inherited |= dict.fromkeys(AUTOMATIC, AUTO)
    return replace(model, inherited=inherited)
