"""Choose the decoder that a model's settings call for."""

from lowmem.errors import LowmemError
from lowmem.postprocessing.decoders import Decoder, Painter, argmax, overlapping
from lowmem.settings.schema import RunSettings
from lowmem.utils.text import list_text
from lowmem.volumes.labels import class_named


def labels_overlap(settings: RunSettings) -> bool:
    """Return whether the model's blocks have a bit for each label, and not the number of one class."""
    return settings.activation == "sigmoid" and not settings.painted


def decoder_for(settings: RunSettings) -> Decoder:
    if settings.activation == "softmax":
        return argmax
    if labels_overlap(settings):
        return overlapping
    # A label that `structures` leaves out must leave no hole in those beneath it.
    wanted = {settings.class_numbers[name] for name in settings.mask_labels}
    return Painter(tuple(number for number in paint_order(settings) if number in wanted))


def paint_order(settings: RunSettings) -> tuple[int, ...]:
    """Return all the classes in the order in which they are painted. Those that the setting leaves out come first."""
    named = [class_named(name, settings.labels) for name in settings.paint_order]
    if 0 in named:
        raise LowmemError(
            f"paint_order names {settings.paint_order[named.index(0)]!r}, which is none of the model's labels: "
            f"{list_text(settings.labels, 30)}."
        )
    last_mentions = list(dict.fromkeys(reversed(named)))[::-1]
    return (*(number for number in settings.class_numbers.values() if number not in named), *last_mentions)
