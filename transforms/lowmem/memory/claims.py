"""Share a GPU's memory between jobs. Run and Train are separate processes, so they tell each other through files.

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
    is_long_running: bool  # False for a Run, which is soon over and is therefore waited for
    share_bytes: int
    left_bytes: int  # of the GPU's free memory, beside the share, when the claim was made


class Claims:
    """The claims on one GPU lie in one folder, which every process that may use it can read."""

    def __init__(self, folder: Path, gpu: Gpu) -> None:
        self._folder = folder / gpu.identity
        self._folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def locked(self) -> Iterator[list[Claim]]:
        """Wait a while for Runs to end, and yield the claims that remain. No other job claims until the block ends."""
        with FileLock(self._folder / "turn.lock"):
            deadline = time.monotonic() + _PATIENCE_SECONDS
            active = self._active()
            if not all(claim.is_long_running for claim in active):
                logger.info("Waiting for a Run on the same GPU to end.")
            while not all(claim.is_long_running for claim in active) and time.monotonic() < deadline:
                time.sleep(0.1)
                active = self._active()
            yield active

    @contextmanager
    def hold(self, claim: Claim) -> Iterator[None]:
        """Hold `claim` until the block ends. Enter it within the block of `locked`."""
        path = (
            self._folder / f"{claim.is_long_running:d}_{claim.share_bytes}_{claim.left_bytes}_{uuid.uuid4().hex}.claim"
        )
        with FileLock(path):
            yield

    def _active(self) -> list[Claim]:
        active = []
        for path in self._folder.glob("*.claim"):
            try:
                with FileLock(path, timeout=0):
                    pass
            except Timeout:
                is_long_running, share, left = map(int, path.name.split("_")[:3])
                active.append(Claim(bool(is_long_running), share, left))
            else:
                with suppress(OSError):
                    path.unlink()
        return active
