"""Who holds which part of a card. Run and Train are separate processes, so they tell each other through files.

A claim is a locked file with its figures in its name. It ends with its process, however that ends.
"""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from lowmem.devices.gpu import Gpu

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Claim:
    lasting: bool  # a Run's is soon over, and so it is waited for
    share_bytes: int
    left_bytes: int  # of the card's free memory, beside the share, when the claim was made


class Claims:
    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self._folder = folder / gpu.identity
        self._folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def turn(self) -> Iterator[list[Claim]]:
        """Wait a while for Runs to end, and give the claims that remain. No other is made until the block ends."""
        with FileLock(self._folder / "turn.lock"):
            deadline = time.monotonic() + _PATIENCE_SECONDS
            living = self._living()
            if not all(claim.lasting for claim in living):
                logger.info("Waiting for a Run on the same card to end.")
            while not all(claim.lasting for claim in living) and time.monotonic() < deadline:
                time.sleep(0.1)
                living = self._living()
            yield living

    @contextmanager
    def hold(self, claim: Claim) -> Iterator[None]:
        """Enter this during a `turn`."""
        path = self._folder / f"{claim.lasting:d}_{claim.share_bytes}_{claim.left_bytes}_{uuid.uuid4().hex}.claim"
        with FileLock(path):
            yield

    def _living(self) -> list[Claim]:
        living = []
        for path in self._folder.glob("*.claim"):
            try:
                with FileLock(path, timeout=0):
                    pass
            except Timeout:
                lasting, share, left = map(int, path.name.split("_")[:3])
                living.append(Claim(bool(lasting), share, left))
            else:
                with suppress(OSError):
                    path.unlink()
        return living
