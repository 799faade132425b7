"""Estimate a network's memory without a GPU, by running it on meta tensors, which have shapes but no values."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lowmem.devices.onednn import has_onednn
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.tensor_counter import LiveBytes, block_bytes
from lowmem.networks.backend.choice import gains_from_winograd, workspace_bytes
from lowmem.networks.build import build_network, meta_network, needs_values, output_of
from lowmem.networks.copies import META, copy_to
from lowmem.networks.head import Head, find_head
from lowmem.networks.meta_shapes import MetaShapes
from lowmem.settings.schema import ModelSettings

logger = logging.getLogger(__name__)

_CHEAP_VOXELS = 128**3  # A patch this small is tried with real tensors, whatever went wrong with meta tensors.

T = TypeVar("T")
Work = Callable[[torch.nn.Module, Placement], object]


@dataclass(frozen=True)
class Peak:
    """These peak bytes include the weights, but not the CUDA context, cuDNN's workspace or fragmentation."""

    on_gpu: int
    on_cpu: int


class NetworkProfile:
    """A profile holds what planning needs to know about a network at one patch size."""

    @torch.inference_mode(False)
    def __init__(self, settings: ModelSettings) -> None:
        self._peaks: dict[tuple[str, Placement], Peak] = {}
        self._settings = settings
        self._meta_network = network = meta_network(settings)
        self.has_batch_norm = any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in network.modules())
        self.tensor_count = len(network.state_dict())
        self.trainable_bytes = sum(block_bytes(each.nbytes) for each in network.parameters() if each.requires_grad)
        self.weight_bytes = sum(block_bytes(each.nbytes) for each in (*network.parameters(), *network.buffers()))
        self.gains_from_winograd = gains_from_winograd(network, settings.roi_size)
        self.head = self._find_head(training=False)

    @cached_property
    def can_checkpoint(self) -> bool:
        from lowmem.networks.activation_checkpointing import recomputed_chains  # It imports MONAI, which a Run may not.

        return bool(recomputed_chains(self._meta_network))

    @cached_property
    def training_head(self) -> str | None:
        """Name the head in training mode. That may differ from `head`, since dropout may follow it."""
        with _disable_current_modes():  # It may first be asked for within a step whose bytes are being counted.
            return self._find_head(training=True)

    @cached_property
    def operations(self) -> int:
        """Count the multiplications and additions in the forward pass of one patch."""
        from torch.utils.flop_counter import FlopCounterMode

        @torch.no_grad()
        def count(network: torch.nn.Module, device: torch.device) -> int:
            with FlopCounterMode(display=False) as counter:
                network.requires_grad_(False).eval()(self._patches(1, device))
            return counter.get_total_flops()

        return self._dry_run(count)

    def winograd_bytes(self) -> int:
        return workspace_bytes(self._meta_network)

    def channels_before(self, head: str | None) -> int:
        return self._settings.outputs if head is None else Head.from_network(self._meta_network, head).weight.shape[1]

    def peak(self, name: str, work: Work, placement: Placement) -> Peak:
        """Return the most bytes that `work` holds at once. The answer is cached under `name` and `placement`."""
        placement = replace(placement, network=META, work=CPU if placement.work == CPU else META)

        def count(network: torch.nn.Module, device: torch.device) -> Peak:
            # Real tensors are tried one patch at a time, so that sizing a batch that cannot fit does not fill the RAM.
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

    def _patches(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.zeros((count, self._settings.inputs, *self._settings.roi_size), device=device)

    def _find_head(self, training: bool) -> str | None:
        @torch.no_grad()
        def find(network: torch.nn.Module, device: torch.device) -> str | None:
            patches = self._patches(2 if training else 1, device)
            return find_head(network.train(training), lambda: output_of(network, patches, self._settings.outputs))

        return self._dry_run(find)

    def _dry_run(self, work: Callable[[torch.nn.Module, torch.device], T]) -> T:
        with torch.random.fork_rng(devices=[], device_type="cuda"):
            try:
                with MetaShapes():
                    return work(copy_to(self._meta_network, META), META)
            except Exception as error:  # A network may need values for anything. A real fault recurs below.
                if math.prod(self._settings.roi_size) > _CHEAP_VOXELS and not needs_values(error):
                    raise
                logger.debug("The network cannot run without values, so it is tried on the CPU: %s", error)
            return work(build_network(self._settings), CPU)


_profiles: dict[str, NetworkProfile] = {}


def profile_of(settings: ModelSettings) -> NetworkProfile:
    shape = [settings.network, settings.roi_size, settings.outputs, settings.inputs]
    key = json.dumps([*shape, has_onednn()], default=repr)
    if key not in _profiles:
        _profiles[key] = NetworkProfile(settings)
    return _profiles[key]
