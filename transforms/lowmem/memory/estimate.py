"""Size a network's work without a card, by doing it on tensors that have shapes but no values."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import FlopCounterMode

from lowmem.devices.onednn import has_onednn
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.tensor_counter import LiveBytes, block_bytes
from lowmem.networks.activation_checkpointing import chains_of
from lowmem.networks.build import build_network, meta_network, needs_values, output_of
from lowmem.networks.copies import META, copy_to
from lowmem.networks.head import Head, find_head
from lowmem.settings.schema import ModelSettings

logger = logging.getLogger(__name__)

_CHEAP_VOXELS = 128**3  # a window that is tried with values whatever went wrong without them

T = TypeVar("T")
Work = Callable[[torch.nn.Module, Placement], object]


@dataclass(frozen=True)
class Peak:
    """With the weights. It leaves out the CUDA context, cuDNN's workspace and fragmentation."""

    on_gpu: int
    on_cpu: int


class NetworkProfile:
    """What planning needs to know of a network at one window size."""

    @torch.inference_mode(False)
    def __init__(self, settings: ModelSettings) -> None:
        self._peaks: dict[tuple[str, Placement], Peak] = {}
        self._settings = settings
        self._blank = blank = meta_network(settings)
        self.can_checkpoint = bool(chains_of(blank))
        self.has_batch_norm = any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in blank.modules())
        self.tensor_count = len(blank.state_dict())
        self.trainable_bytes = sum(block_bytes(each.nbytes) for each in blank.parameters() if each.requires_grad)
        self.weight_bytes = sum(block_bytes(each.nbytes) for each in (*blank.parameters(), *blank.buffers()))
        self.head = self._find_head(training=False)

    @cached_property
    def training_head(self) -> str | None:
        """Dropout may follow the head, which only shows in training."""
        with _disable_current_modes():  # it may first be asked for within a step whose bytes are being counted
            return self._find_head(training=True)

    @cached_property
    def operations(self) -> int:
        """The multiplications and additions of one window's forward pass."""
        settings = self._settings

        @torch.no_grad()
        def count(network: torch.nn.Module, device: torch.device) -> int:
            with FlopCounterMode(display=False) as counter:
                network.requires_grad_(False).eval()(
                    torch.zeros((1, settings.inputs, *settings.roi_size), device=device)
                )
            return counter.get_total_flops()

        return self._dry_run(count)

    def channels_before(self, head: str | None) -> int:
        return self._settings.classes if head is None else Head.of(self._blank, head).weight.shape[1]

    def peak(self, name: str, work: Work, placement: Placement) -> Peak:
        """The most bytes that `work` holds. The answer is kept under `name`."""
        placement = replace(placement, network=META, work=CPU if placement.work == CPU else META)

        def count(network: torch.nn.Module, device: torch.device) -> Peak:
            # With values, one window at a time, lest sizing a batch that cannot fit should fill the RAM.
            tried = placement if device == META else Placement(CPU, CPU, checkpointing=placement.checkpointing)
            with LiveBytes(device.type) as live:
                for tensor in (*network.parameters(), *network.buffers()):
                    live.counter.add(tensor)
                work(network, tried)
            more = (placement.batch - tried.batch) * (live.peak_with_copies - self.weight_bytes)
            return Peak(live.counter.peak_bytes + more, live.peak_with_copies + more)

        if (name, placement) not in self._peaks:
            self._peaks[name, placement] = self._dry_run(count)
        return self._peaks[name, placement]

    def _find_head(self, training: bool) -> str | None:
        settings = self._settings

        @torch.no_grad()
        def find(network: torch.nn.Module, device: torch.device) -> str | None:
            windows = torch.zeros((1 + training, settings.inputs, *settings.roi_size), device=device)
            return find_head(network.train(training), lambda: output_of(network, windows, settings.classes))

        return self._dry_run(find)

    def _dry_run(self, work: Callable[[torch.nn.Module, torch.device], T]) -> T:
        with torch.random.fork_rng(devices=[], device_type="cuda"):
            try:
                return work(copy_to(self._blank, META), META)
            except Exception as error:  # a network may need values for anything; a real fault comes again below
                if math.prod(self._settings.roi_size) > _CHEAP_VOXELS and not needs_values(error):
                    raise
                logger.debug("The network cannot run without values, so it is tried on the CPU: %s", error)
            return work(build_network(self._settings), CPU)


_profiles: dict[str, NetworkProfile] = {}


def profile_of(settings: ModelSettings) -> NetworkProfile:
    shape = [settings.network, settings.roi_size, settings.classes, settings.inputs]
    key = json.dumps([*shape, has_onednn()], default=repr)
    if key not in _profiles:
        _profiles[key] = NetworkProfile(settings)
    return _profiles[key]
