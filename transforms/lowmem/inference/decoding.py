"""Choose the decoder that a model's settings call for."""

from lowmem.postprocessing.decoders import Decoder, argmax
from lowmem.settings.schema import RunSettings


def decoder_for(settings: RunSettings) -> Decoder:
    return argmax
