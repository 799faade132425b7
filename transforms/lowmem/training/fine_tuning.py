"""Choose the one network of an imported model from which Train starts."""

from dataclasses import replace

from lowmem.errors import LowmemError
from lowmem.models.model import Model
from lowmem.utils.text import list_text
from lowmem.volumes.labels import class_named


def trainable(model: Model) -> Model:
    """Return an imported model as the network that knows its labels, downloaded if need be. Others stay as they are."""
    if not model.imported or not model.is_imported or model.part:
        return model
    settings = model.settings_for_importer()
    if "labels" in model.stated:
        names = list(settings.labels)
        known = [names[number - 1] for name in model.stated["labels"] if (number := class_named(name, names))]
        # Labels that are all new can start from any network.
        settings = settings.model_copy(update={"structures": tuple(known or settings.structures or names[:1])})
    if not (parts := model.imported.parts(settings)):
        model.imported.fetch(settings)
        parts = model.imported.parts(settings)
    if len(parts) > 1:
        wanted = settings.mask_labels
        groups = (list_text([name for name in part.trained["labels"] if name in wanted], 2) for part in parts)
        raise LowmemError(
            f"Train needs a single network, and these labels belong to {len(parts)} of {model.name}'s: "
            f"{'; '.join(groups)}. Set 'structures' or 'labels' to those of one network, or start from a model that "
            "is a single network, such as totalsegmentator_fast."
        )
    if parts[0].previous_stage:
        raise LowmemError(
            f"Train needs a single network, and {model.name} is a cascade. Start from its 3d_lowres model, or from a "
            "3d_fullres one."
        )
    return replace(model, part=parts[0])
