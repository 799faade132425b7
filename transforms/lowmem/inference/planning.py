"""The memory of a Run, from the model and the scans' headers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from lowmem.cache.arrays import fill_bytes
from lowmem.devices.placement import CPU, Placement
from lowmem.inference.input_modes import windows_over
from lowmem.memory.budget import Budget
from lowmem.memory.estimate import profile_of
from lowmem.memory.plan import MARGIN, SLACK, Plan, Planner, with_activations, with_overhead
from lowmem.postprocessing.components import component_bytes, component_scratch_bytes
from lowmem.postprocessing.restore import Pieces
from lowmem.postprocessing.slabs import slab_bytes
from lowmem.preprocessing.grid import ModelGrid, layout_of
from lowmem.preprocessing.model_input import read_bytes
from lowmem.preprocessing.resized import READ_AT_ONCE
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.blending import blender_bytes, host_spill_bytes, spilled_bytes
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Geometry, Size

# However large the budget, no more than this waits in RAM, and no more on the card. The rest goes to disk.
SPILL_BYTES = 256 * MIB
MASK_SPILL_BYTES = 64 * MIB
# A window of this many voxels keeps a card busy. Smaller ones go in batches.
_BUSY_VOXELS = 96**3
_LARGEST_BATCH = 8


def blended_head(settings: RunSettings) -> str | None:
    """The head, if its input is narrower than the logits. That input is then blended in their place."""
    profile = profile_of(settings)
    return profile.head if profile.channels_before(profile.head) < settings.classes else None


def blended_channels(settings: RunSettings) -> int:
    return profile_of(settings).channels_before(blended_head(settings))


def _steps(scan: Geometry, spacing_mm: tuple[float, ...], window: Size) -> np.ndarray:
    """Scan voxels per model voxel. However fine a scan is, a window covers no more than all of it."""
    return np.minimum(spacing_mm / scan.spacing_mm, np.maximum(np.divide(scan.shape, window), 4))


def _sides(scan: Geometry, spacing_mm: tuple[float, ...]) -> list[float]:
    return sorted(scan.spacing_mm * scan.shape / spacing_mm)


class RunPlanner(Planner):
    """One plan for all of `scans`, whose geometries are in file order. `as_one` is that of an `Request`."""

    title = "Run"
    trains = False
    work_stages = ("preprocessing", "blending", "restoring")

    def __init__(self, settings: RunSettings, scans: Sequence[Geometry], budget: Budget, as_one: bool = False) -> None:
        super().__init__(settings, budget)
        layouts = [layout_of(scan, settings) for scan in scans]
        # The overlap that waits spans a scan's two shorter axes.
        shape = ModelGrid.over(*max(layouts, key=lambda layout: math.prod(_sides(*layout)[:2]))).shape
        self._windows = windows_over(shape, settings)
        self.as_one = as_one
        self.cleans_the_mask = as_one or (settings.largest_cc and not settings.stretches_labels)
        # The network's grid, if its components are found.
        self._cleaned = Geometry(tuple(map(len, self._windows.region)), np.eye(4))
        self._cleans_the_grid = settings.largest_cc and settings.stretches_labels
        self._channels = blended_channels(settings)
        self._all_overlap_bytes = host_spill_bytes(self._windows, self._channels)
        self._overlap_bytes = min(self._all_overlap_bytes, SPILL_BYTES)
        self._mask_bytes = min(max(math.prod(scan.shape) for scan in scans), MASK_SPILL_BYTES)
        self._slab_bytes = max(slab_bytes(scan) + self.cleans_the_mask * component_bytes(scan.shape) for scan in scans)
        self._slab_bytes += self._cleans_the_grid * (slab_bytes(self._cleaned) + component_bytes(self._cleaned.shape))
        self.steps = np.max([_steps(*layout, settings.roi_size) for layout in layouts], axis=0)
        self.caching_bytes = max(*map(fill_bytes, scans), read_bytes(self.steps))

    def reading_bytes(self, size: Size) -> int:
        """Of reading one channel of a box of `size`, beside the result if that is resized."""
        if self.settings.is_resized:
            size = tuple(side + side // 8 for side in READ_AT_ONCE)
        return read_bytes(self.steps, size)

    def choose(self) -> Plan:
        """A Run goes to the CPU if others hold the room it needs, or if `device` is auto and the card too small."""
        candidates = self.candidates()
        if plan := self._first_fit(candidates, self.budget):
            return plan
        budget, smallest = self.budget, self.size(candidates[-1])
        wanted = smallest.gpu_bytes_with_margin
        is_allowed = wanted <= (self.settings.gpu_budget or math.inf)
        may_leave = is_allowed and (self.settings.device == "auto" or self._fits_the_empty_gpu(smallest))
        if may_leave and wanted > budget.gpu_bytes and (plan := self.below(smallest)):
            note = f"Run does not fit {self._gpu_budget_text()}, so the network is on the CPU, which is slower."
            return replace(plan, notes=(note,))
        raise self._refusal(smallest, [])

    def candidates(self) -> list[Placement]:
        """Those on the budget's device, from the fastest to the leanest."""
        busy = min(max(_BUSY_VOXELS // math.prod(self.settings.roi_size), 1), _LARGEST_BATCH) if self.budget.gpu else 1
        return self._on_one_device(self._fastest(min(self.settings.sw_batch_size or busy, len(self._windows))))

    def scratch_bytes(self, plan: Plan) -> int:
        """The disk space for the overlap that waits."""
        return max(self._all_overlap_bytes - plan.spill_bytes, 0)

    def mask_scratch_bytes(self, plan: Plan, scan: Geometry) -> int:
        """The disk space for a mask whose windows do not come in the order of its file's slices, or its components."""
        is_plain = self.settings.axes == "ras" and not (self._windows.owned or self._cleans_the_grid)
        is_in_order = is_plain and self._windows.axes[0] == scan.slab_axis and not scan.slabs_descend
        waiting = 0 if is_in_order else max(math.prod(scan.shape) - plan.mask_spill_bytes, 0)
        on_the_grid = self._cleans_the_grid * 2 * component_scratch_bytes(self._cleaned.shape)
        return waiting + on_the_grid + self.cleans_the_mask * component_scratch_bytes(scan.shape)

    def within(self, budget: Budget) -> "RunPlanner":
        other = copy.copy(self)
        other.budget = budget
        return other

    def size(self, placement: Placement) -> Plan:
        window, weights = self.settings.roi_size, self.profile.weight_bytes
        peak = self.profile.peak("run", self._forward, replace(placement, work=CPU))
        one_channel = placement.batch * 4 * math.prod(window)
        images, outputs = one_channel * self.settings.inputs, one_channel * self._channels
        blender = outputs // placement.batch if self._windows.owned else blender_bytes(window, self._channels)
        scan_plane = math.ceil(math.prod((np.array(window) + 2)[1:] * np.maximum(self.steps[1:], 1) + 1))
        restoring = max(Pieces(window, self._channels, self.settings.classes).most_bytes(scan_plane), blender)
        last_image = images // placement.batch  # from which the next one takes its overlap
        reading = self.reading_bytes(window) + 2 * (images + last_image)

        gpu: dict[str, int] = {}
        ram = {"weights": 2 * weights, "data": reading + self._slab_bytes}
        gpu_spill = 0
        if placement.network == CPU:
            busiest = max(peak.on_cpu - weights, outputs + restoring)
            ram |= {"logits": outputs, "activations": busiest - outputs, "blending": blender}
        elif placement.work == CPU:
            gpu = with_activations(peak.on_gpu, weights=weights, data=images, logits=outputs)
            ram |= {"logits": outputs, "blending": blender + restoring}
            ram["data"] += self.settings.workers * reading
        else:
            gaussian = 4 * math.prod(window)
            between_windows = max(peak.on_gpu + last_image, weights + reading) + gaussian
            # A batch is freed before its last cell is restored.
            beside_the_blender = max(outputs + blender, outputs * (placement.batch > 1) + restoring)
            within_a_window = weights + last_image + blender + beside_the_blender
            room = self.budget.gpu_bytes / MARGIN / SLACK - max(between_windows, within_a_window) - 2
            between, gpu_spill = spilled_bytes(self._windows, self._channels, min(room, SPILL_BYTES))
            most = max(between_windows, within_a_window) + between  # the blender counts what a window adds to the shelf
            data, blending = images + last_image, gaussian + between
            gpu = with_activations(most, weights=weights, data=data, logits=outputs, blending=blending)
            ram["blending"] = blender

        # The shelves get what is left, in proportion to what they could use.
        spills = [self._overlap_bytes, self._mask_bytes]
        without_spills = sum(with_overhead(ram).values())
        room = self.budget.ram_bytes - without_spills
        wanted = sum(with_overhead(ram | {"spills": sum(spills)}).values()) - without_spills
        spill, mask_spill = (int(size * min(max((room - 2) / max(wanted, 1), 0), 1)) for size in spills)
        ram["blending"] += spill
        ram["data"] += mask_spill
        return Plan(placement, gpu, with_overhead(ram, self.caching_bytes), spill, gpu_spill, mask_spill)

    @torch.no_grad()
    def _forward(self, network: torch.nn.Module, placement: Placement) -> None:
        settings = self.settings
        runner = TorchPredictor(
            network.eval(), replace(placement, work=placement.network), blended_head(settings), settings.classes
        )
        runner(torch.zeros((placement.batch, settings.inputs, *settings.roi_size), device=placement.network))
