"""Check the setting `structures`, which names the labels that a mask is to have."""

from collections.abc import Collection

from lowmem.errors import LowmemError
from lowmem.settings.layers import nearest
from lowmem.utils.label_names import name_key
from lowmem.volumes.labels import class_named


def check_structures(structures: Collection[str], labels: Collection[str], model: str) -> None:
    by_key = {name_key(name): name for name in labels}
    for name in structures:
        if name_key(name) not in by_key:
            guess = by_key[str(nearest(name_key(name), by_key))]
            raise LowmemError(
                f"Model {model!r} has no structure {name!r}. The nearest one is {guess!r}, and 'lowmem models' with "
                "the model's name lists them all."
            )


def spelt_as(names: Collection[str], labels: Collection[str]) -> tuple[str, ...]:
    """Return those of `labels` that are among `names`, in whatever way those are spelt."""
    numbers = {class_named(name, labels) for name in names}
    return tuple(label for number, label in enumerate(labels, start=1) if number in numbers)
