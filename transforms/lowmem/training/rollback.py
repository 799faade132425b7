"""Serve earlier weights again."""

import filecmp
from pathlib import Path

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import read_checkpoint
from lowmem.models.imported import ImportedModel
from lowmem.models.model import Model
from lowmem.models.networks import load_network
from lowmem.training.lock import training_lock
from lowmem.training.publishing import keep_served_weights
from lowmem.utils.atomic import copy_file


def kept_weights(model: Model) -> list[Path]:
    """Return the weights that were served before, the latest first. Those that training began with come last."""
    first = [path for path in (model.first_weights_path(),) if path and path.is_file()]
    return [*sorted(model.earlier_dir.glob("[0-9]*.pt"), reverse=True), *first]


def is_served(model: Model, path: Path) -> bool:
    served = model.weights_path()
    return served is not None and filecmp.cmp(served, path, shallow=False)


def serve_earlier_weights(model: Model, source: Path | None = None) -> Path:
    """Serve the weights in `source`, or else those from before the last change, and return their file."""
    with training_lock(model):
        source = source or next((path for path in kept_weights(model) if not is_served(model, path)), None)
        if source is None:
            advice = " To go back to the imported model, add --imported." if isinstance(model, ImportedModel) else ""
            raise LowmemError(f"Model {model.name!r} has no earlier weights in {model.earlier_dir}.{advice}")
        if not source.is_file():
            raise LowmemError(f"There is no file {source}. 'lowmem restore --list' shows the weights that are kept.")
        for network in model.served_with(read_checkpoint(source)).networks():
            load_network(network)  # nothing is replaced by what cannot run
        keep_served_weights(model)
        # Under their own name, pretrained weights keep to their labels.
        if (first := model.first_weights_path()) and first.is_file() and filecmp.cmp(first, source, shallow=False):
            model.published_path.unlink(missing_ok=True)
        else:
            copy_file(source, model.published_path)
    return source


def serve_imported_weights(model: Model) -> None:
    """Take fine-tuned weights out of service. The imported ones need not all be downloaded for that."""
    if not isinstance(model, ImportedModel):
        raise LowmemError(f"Model {model.name!r} is not imported. 'lowmem restore --list' shows its earlier weights.")
    with training_lock(model):
        keep_served_weights(model)
        model.published_path.unlink(missing_ok=True)
