"""Check the setting `structures`, which names the labels that a mask is to have."""

from collections.abc import Collection

from lowmem.errors import LowmemError
from lowmem.settings.layers import nearest
from lowmem.settings.schema import Settings
from lowmem.utils.label_names import name_key


def check_structures(structures: Collection[str], labels: Collection[str], model: str) -> None:
    by_key = {name_key(name): name for name in labels}
    for name in structures:
        if name_key(name) not in by_key:
            guess = by_key[str(nearest(name_key(name), by_key))]
            raise LowmemError(
                f"Model {model!r} has no structure {name!r}. The nearest one is {guess!r}, and 'lowmem models' with "
                "the model's name lists them all."
            )


def with_structures(settings: Settings, labels: dict[str, int], model: str) -> Settings:
    """Return `settings` with these `labels`, and with `structures` checked against them and spelt as they are."""
    check_structures(settings.structures, labels, model)
    settings = settings.model_copy(update={"labels": labels})
    return settings.model_copy(update={"structures": tuple(settings.mask_labels) if settings.structures else ()})
