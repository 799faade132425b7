"""Count a card's live tensors, be it real or simulated."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowmem.memory.card import Card
from lowmem.memory.ledger import Ledger, LiveBytes


@contextmanager
def counting(card: Card) -> Iterator[Ledger]:
    if card.device.type == "cuda":
        with LiveBytes("cuda") as live:
            yield live.ledger
    else:
        card.reset_peaks()
        yield getattr(torch, card.device.type).ledger
