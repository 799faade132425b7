"""Run SAM 2 on the slices of a view, on the device that the plan allows, and keep the features of each."""

import threading
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import torch

from lowmem.cache.memo import Memo
from lowmem.devices.placement import CPU
from lowmem.devices.precision import autocast
from lowmem.inference.sam.view import View
from lowmem.memory.fallback import OomFallback
from lowmem.memory.plan import Plan
from lowmem.networks.copies import copy_to
from lowmem.networks.sam import Choice, Features, Frame, MemoryBank, Sam, for_a_video

T = TypeVar("T")
_stepping = threading.Lock()  # Runs in several threads share the network, and each step sets its size.


class SamPredictor:
    """Between its steps, it holds only the network on a GPU. So any step can be repeated on the CPU."""

    def __init__(self, network: Sam, fallback: OomFallback, memo: Memo, memo_bytes: int) -> None:
        self._on_cpu = self._network = network
        self._fallback, self._memo, self._memo_bytes = fallback, memo, memo_bytes
        self._last: tuple[tuple[str, int], Features] | None = None

    def decode(
        self,
        view: View,
        index: int,
        points: torch.Tensor,
        bank: MemoryBank | None = None,
        earlier: Frame | None = None,
        choose: Choice = for_a_video,
    ) -> Frame:
        """Find the object in the slice `index`. `Sam.decode` explains the other arguments."""
        features = self._features(view, index)
        return self._attempt(
            "while decoding a mask", view, lambda network: network.decode(features, points, bank, earlier, choose)
        )

    def remember(self, view: View, index: int, frame: Frame, is_prompted: bool) -> Frame:
        features = self._features(view, index)
        return self._attempt(
            "while encoding a mask", view, lambda network: network.remember(features, frame, is_prompted)
        )

    def kept(self, view: View, what: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return what the network has computed from `view`, if that is in the cache, or else compute and keep it."""
        return self._memo.load_or_compute(f"{view.key} {what} {self._fallback.plan.placement.precision}", compute)

    def _features(self, view: View, index: int) -> Features:
        def encode(network: Sam) -> np.ndarray:
            self._memo.trim(self._memo_bytes)
            return torch.cat([each.flatten() for each in network.encode(view.image(index))]).numpy()

        if self._last is None or self._last[0] != (view.key, index):
            values = self.kept(view, f"slice {index}", lambda: self._attempt("while encoding a slice", view, encode))
            self._last = (view.key, index), Features.of(torch.from_numpy(values), view.size)
        return self._last[1]

    def _attempt(self, doing: str, view: View, step: Callable[[Sam], T]) -> T:
        @torch.no_grad()
        def on_device(plan: Plan) -> T:
            device = plan.placement.network
            if self._network.device != device:
                self._network = self._on_cpu if device == CPU else cast(Sam, copy_to(self._on_cpu, device))
            with _stepping, autocast(device, plan.placement.precision):
                self._network.set_size(view.size)
                return step(self._network)

        return self._fallback.attempt(doing, on_device)
