"""Plan the memory of a Run from the model and the scans' headers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lowmem.cache.arrays import caching_peak_bytes
from lowmem.devices.placement import CPU, Placement
from lowmem.devices.transfers import IN_FLIGHT_BYTES, pinned_bytes
from lowmem.inference.input_modes import input_mode
from lowmem.memory.budget import Budget
from lowmem.memory.estimate import Peak, profile_of
from lowmem.memory.plan import MARGIN, SLACK, Plan, Planner, split_gpu_peak, with_overhead
from lowmem.models.served import Served
from lowmem.networks.backend.choice import LLVM_BYTES
from lowmem.networks.channels_last import with_head_as_product
from lowmem.networks.copies import copy_to, is_on
from lowmem.postprocessing.components import component_bytes, component_scratch_bytes
from lowmem.postprocessing.label_masks import bits_dtype
from lowmem.postprocessing.restore import RestoreLimits
from lowmem.postprocessing.slabs import slab_bytes
from lowmem.preprocessing.grid import oriented_scan
from lowmem.preprocessing.model_input import read_bytes
from lowmem.preprocessing.resamplers import grid_shape
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.backend_check import CheckedPredictor
from lowmem.sliding_window.predictors import (
    SUM_BYTES,
    AveragingPredictor,
    Predictor,
    TorchPredictor,
    is_sure_of_background,
)
from lowmem.sliding_window.reader import held_windows
from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Geometry, Size

# However large the budget, no more than this waits in RAM. The rest spills to disk.
SPILL_BYTES = 256 * MIB
# As much may wait on the GPU, or an eighth of its budget up to this limit, since the network waits for each copy.
_GPU_SPILL_BYTES = 1024 * MIB
MASK_SPILL_BYTES = 64 * MIB
_BLENDING_BYTES = 512 * MIB
# A window of this many voxels keeps a GPU busy. Smaller ones go in batches.
_BUSY_VOXELS = 96**3
_LARGEST_BATCH = 8
_ROUNDING_BYTES = 2  # These stay free, so that rounding up cannot push a plan past its budget.


def blended_head(settings: RunSettings) -> str | None:
    """Name the network's head if its input is narrower than the logits. That input is then blended in their place."""
    profile = profile_of(settings)
    return profile.head if profile.channels_before(profile.head) < settings.outputs and not settings.ensemble else None


def blended_channels(settings: RunSettings) -> int:
    return profile_of(settings).channels_before(blended_head(settings))


def torch_predictor(network: torch.nn.Module, settings: RunSettings, placement: Placement) -> TorchPredictor:
    """Make the predictor for one pass of one network."""
    return TorchPredictor(network.eval(), placement, blended_head(settings), settings.outputs)


def run_predictor(network: torch.nn.Module, settings: RunSettings, placement: Placement, scratch: Path) -> Predictor:
    """Make the predictor whose memory `RunPlanner` counts. An ensemble is a `ModuleList` of its members."""
    members = network if type(network) is torch.nn.ModuleList else [network]
    predictors = [_member_predictor(each, settings, placement) for each in members]
    if not _averages(settings):
        return predictors[0]
    # A GPU would have to be waited for after each pass.
    may_skip = settings.speed == "fast" and placement.network == CPU and len(settings.flips) > 1

    def is_enough(outputs: torch.Tensor) -> bool:
        return may_skip and is_sure_of_background(outputs, predictors[0].head, settings.activation == "softmax")

    return AveragingPredictor(predictors, settings.flips, scratch, is_enough)


def _member_predictor(network: torch.nn.Module, settings: RunSettings, placement: Placement) -> Predictor:
    if placement.network != CPU:
        return torch_predictor(network, settings, placement)
    network = network.eval() if is_on(network, CPU) else copy_to(network, CPU).eval()

    def predictor_of(network: torch.nn.Module) -> Predictor:
        return torch_predictor(with_head_as_product(network, profile_of(settings).head), settings, placement)

    return CheckedPredictor(network, predictor_of) if placement.backend == "winograd" else predictor_of(network)


def _averages(settings: RunSettings) -> bool:
    return bool(settings.ensemble) or len(settings.flips) > 1


def run_planner(
    served: Served, scans: Sequence[Geometry], budget: Budget, pipeline_largest_cc: bool = False
) -> "RunPlanner":
    """Return the planner for the model's largest network. They run one at a time, so its plan serves them all."""
    first, *others = (RunPlanner(each.settings, scans, budget, pipeline_largest_cc) for each in served.networks())

    def needs(planner: RunPlanner) -> tuple[int, int]:
        plan = planner.plan_for(planner.candidates()[-1])
        return plan.gpu_bytes, plan.ram_bytes

    return max(first, *others, key=needs) if others else first


def _steps(scan: Geometry, spacing_mm: tuple[float, ...], window: Size) -> np.ndarray:
    """Return the scan voxels per model voxel. However fine a scan is, a window covers no more than all of it."""
    return np.minimum(spacing_mm / scan.spacing_mm, np.maximum(np.divide(scan.shape, window), 4))


def _sides(scan: Geometry, spacing_mm: tuple[float, ...]) -> list[float]:
    return sorted(scan.spacing_mm * scan.shape / spacing_mm)


class RunPlanner(Planner):
    """One plan serves all of `scans`, whose geometries are in file order. `Request` explains `pipeline_largest_cc`."""

    title = "Run"
    trains = False
    work_stages = ("preprocessing", "blending", "restoring")

    def __init__(
        self, settings: RunSettings, scans: Sequence[Geometry], budget: Budget, pipeline_largest_cc: bool = False
    ) -> None:
        super().__init__(settings, budget)
        layouts = [oriented_scan(scan, settings) for scan in scans]
        # The overlap that waits spans a scan's two shorter axes.
        widest = max(scans, key=lambda scan: math.prod(_sides(*oriented_scan(scan, settings))[:2]))
        shape = grid_shape(widest, settings)
        self.mode = mode = input_mode(settings)
        self._windows = mode.windows(shape)
        self.pipeline_largest_cc = pipeline_largest_cc
        self.filters_components = pipeline_largest_cc or (settings.largest_cc and not mode.decodes_on_grid)
        # This is the network's grid, on which some input modes find the largest components.
        self._network_grid = Geometry(tuple(map(len, self._windows.region)), np.eye(4))
        self._filters_on_grid = settings.largest_cc and mode.decodes_on_grid
        self._channels = blended_channels(settings)
        self._most_overlap_bytes = self._windows.spilled_bytes(self._channels, math.inf)[1]
        # A free slot only serves overlap of about its own size, so a spill buffer can take nearly twice as much.
        self._all_overlap_bytes = 2 * self._most_overlap_bytes
        self._mask_bytes = min(max(math.prod(scan.shape) for scan in scans), MASK_SPILL_BYTES)
        self._slab_bytes = max(
            slab_bytes(scan) + self.filters_components * component_bytes(scan.shape) for scan in scans
        )
        self._slab_bytes += self._filters_on_grid * (
            slab_bytes(self._network_grid) + component_bytes(self._network_grid.shape)
        )
        self._scan_steps = np.max([_steps(*layout, settings.roi_size) for layout in layouts], axis=0)
        self._scan_voxels = math.ceil(math.prod(np.add(settings.roi_size, 2) * np.maximum(self._scan_steps, 1)))
        self.caching_bytes = max(*map(caching_peak_bytes, scans), read_bytes(self._scan_steps, settings=settings))

    def reading_bytes(self, size: Size) -> int:
        """Bound the memory of reading one channel of an input of `size`, not counting a resized result."""
        return read_bytes(self._scan_steps, self.mode.read_size(size), self.settings)

    def choose(self) -> Plan:
        candidates = self.candidates()
        plan, fastest = self._first_fit_or_cpu(candidates), candidates[0]
        if plan.placement.network != fastest.network or plan.placement.backend == fastest.backend:
            return plan
        note = "The CPU's fast back end does not fit the RAM that is free or 'ram_budget', so Run is slower."
        return replace(plan, notes=(*plan.notes, note))

    def candidates(self) -> list[Placement]:
        """List the placements on the budget's device, from the fastest to the leanest."""
        busy = min(max(_BUSY_VOXELS // math.prod(self.settings.roi_size), 1), _LARGEST_BATCH) if self.budget.gpu else 1
        fastest = self._fastest(min(self.settings.sw_batch_size or busy, len(self._windows)))
        fastest = replace(fastest, copy_stream=fastest.work != fastest.network and fastest.batch < len(self._windows))
        return self._on_one_device(self._with_backend(fastest))

    def _with_backend(self, placement: Placement) -> Placement:
        """Winograd's filtering would round too much in bf16, but gains more than bf16 does."""
        asked, is_on_cpu = self.settings.backend, placement.network == CPU
        is_wanted = self.profile.gains_from_winograd if asked == "auto" else asked == "winograd"
        if not is_wanted or (is_on_cpu and self.settings.precision == "bf16"):
            return placement
        return replace(placement, cpu_backend="winograd", precision="fp32" if is_on_cpu else placement.precision)

    def scratch_bytes(self, plan: Plan) -> int:
        """Return the disk space for the overlap that waits, and for the running sum of an ensemble."""
        running_sum = _averages(self.settings) * plan.placement.batch * self._windows.aggregator_bytes(self._channels)
        return max(self._all_overlap_bytes - plan.spill_bytes, 0) + running_sum

    def mask_scratch_bytes(self, plan: Plan, scan: Geometry, passes: int = 1) -> int:
        """Return the disk space for a mask whose blocks do not come in its file's order, and for its components."""
        is_plain = self.settings.axes == "ras" and self._windows.keeps_order and not self._filters_on_grid
        is_in_order = is_plain and self._windows.axes[0] == scan.slab_axis and not scan.slabs_descend
        waiting = 0 if is_in_order and passes == 1 else max(passes * math.prod(scan.shape) - plan.mask_spill_bytes, 0)
        on_the_grid = self._filters_on_grid * 2 * component_scratch_bytes(self._network_grid.shape)
        return waiting + on_the_grid + self.filters_components * component_scratch_bytes(scan.shape)

    def within(self, budget: Budget) -> "RunPlanner":
        other = copy.copy(self)
        other.budget = budget
        return other

    def plan_for(self, placement: Placement) -> Plan:
        """Add up a Run's bytes on the CPU, with only the network on the GPU, or with everything on the GPU."""
        window, one_network = self.settings.roi_size, self.profile.weight_bytes
        weights = one_network * (1 + len(self.settings.ensemble))
        one_channel = placement.batch * 4 * math.prod(window)
        images, outputs = one_channel * self.settings.inputs, one_channel * self._channels
        peak = self._forward_peak(placement, images, outputs)
        blender = self._windows.aggregator_bytes(self._channels)
        scan_plane = math.ceil(math.prod((np.array(window) + 2)[1:] * np.maximum(self._scan_steps[1:], 1) + 1))
        restoring = max(RestoreLimits(window, self._channels, self.settings.outputs).most_bytes(scan_plane), blender)
        last_image = images // placement.batch  # The next window takes its overlap from this one.
        reading = self.reading_bytes(window) + 2 * (images + last_image)

        gpu: dict[str, int] = {}
        # While a network is loaded, its weights are held twice. A CPU also keeps copies in oneDNN's layout.
        loading_bytes = max(self.caching_bytes, one_network)
        ram = {"weights": weights + one_network * (placement.network == CPU), "data": reading + self._slab_bytes}
        ram["data"] += (placement.work == CPU) * (held_windows(last_image) - 1) * last_image
        if self.settings.activation == "sigmoid":  # A block has a bit for each label, and is turned twice.
            ram["data"] += 3 * bits_dtype(self.settings.outputs).itemsize * self._scan_voxels
        # Most of a large window's overlap goes to disk in any case, so the window itself takes the place of the rest.
        gpu_spill, overlap_room = 0, _BLENDING_BYTES - 2 * blender
        if placement.network == CPU:
            busiest = max(peak.on_cpu - weights, outputs + restoring)
            if placement.backend == "winograd":  # It copies no features, but there must be room to fall back to torch.
                busiest = max(busiest, peak.on_gpu - weights + self.profile.winograd_bytes()) + LLVM_BYTES
            ram |= {"logits": outputs, "activations": busiest - outputs, "blending": blender}
        elif placement.work == CPU:
            copied = outputs * placement.copy_stream
            gpu = split_gpu_peak(peak.on_gpu + copied, weights=weights, data=images, logits=outputs + copied)
            ram |= {"logits": pinned_bytes(outputs), "blending": blender + restoring}
            overlap_room -= ram["logits"] - outputs
            passes = (1 + len(self.settings.ensemble)) * len(self.settings.flips)
            ram["data"] += min(2 * passes * pinned_bytes(images), max(IN_FLIGHT_BYTES, pinned_bytes(images)))
            if workers := self.settings.workers:  # They do all the reading, and this thread only takes their results.
                ram["data"] += (workers - 1) * reading + images + last_image
        else:
            gaussian = 4 * math.prod(window)
            between_windows = max(peak.on_gpu + last_image, weights + reading) + gaussian
            # A batch is freed before its last cell is restored.
            beside_the_blender = max(outputs + blender, outputs * (placement.batch > 1) + self._restoring_on_gpu())
            within_a_window = weights + last_image + blender + beside_the_blender
            room = self.budget.gpu_bytes / MARGIN / SLACK - max(between_windows, within_a_window) - _ROUNDING_BYTES
            room = min(room, max(SPILL_BYTES, self.budget.gpu_bytes / 8), _GPU_SPILL_BYTES)
            between, gpu_spill = self._windows.spilled_bytes(self._channels, room)
            # `blender` counts what a window adds to the spill. What it takes from there stays during the next pass.
            most = max(between_windows + gpu_spill, within_a_window + between)
            data, blending = images + last_image, gaussian + gpu_spill
            gpu = split_gpu_peak(most, weights=weights, data=data, logits=outputs, blending=blending)
            # What is on its way to or from the GPU lies in pinned RAM, which may be rounded up to twice its size.
            leaves_gpu = gpu_spill < self._most_overlap_bytes
            ram["blending"] = blender + leaves_gpu * 2 * min(2 * blender, IN_FLIGHT_BYTES)
            two_batches = 2 * 4 * placement.batch * self.settings.inputs * self._scan_voxels
            ram["data"] += sum(min(2 * size, IN_FLIGHT_BYTES) for size in (two_batches, self._scan_voxels))

        # The spill buffers get what is left, in proportion to what they could use.
        spills = [min(self._all_overlap_bytes, SPILL_BYTES, max(overlap_room, 0)), self._mask_bytes]
        without_spills = sum(with_overhead(ram).values())
        room = self.budget.ram_bytes - without_spills
        wanted = sum(with_overhead(ram | {"spills": sum(spills)}).values()) - without_spills
        spill, mask_spill = (int(size * min(max((room - _ROUNDING_BYTES) / max(wanted, 1), 0), 1)) for size in spills)
        ram["blending"] += spill
        ram["data"] += mask_spill
        return Plan(placement, gpu, with_overhead(ram, loading_bytes), spill, gpu_spill, mask_spill)

    def _restoring_on_gpu(self) -> int:
        """Bound the memory beside a cell: interpolating takes a window's worth, and decoding a few planes of logits."""
        window, classes = self.settings.roi_size, self.settings.outputs
        sides = sorted(size + 1 for size in window)
        at_once = max(4 * RestoreLimits(window, self._channels, classes).logit_voxels, sides[1] * sides[2])
        decoding = 4 * math.prod(sides) + 4 * (self._channels + classes + 4) * at_once
        return max(decoding, self._windows.aggregator_bytes(self._channels))

    def _forward_peak(self, placement: Placement, images: int, outputs: int) -> Peak:
        """Count one pass of one network, and add what averaging holds beside it: the sum, and flipped copies."""
        placement = replace(placement, work=CPU, copy_stream=False)
        one = self.profile.peak(f"run {blended_head(self.settings)}", self._forward, placement)
        if not _averages(self.settings):
            return one
        weights = self.profile.weight_bytes
        more = len(self.settings.ensemble) * weights + images
        on_gpu, on_cpu = (max(peak, weights + 2 * outputs) + more for peak in (one.on_gpu, one.on_cpu))
        return Peak(on_gpu + outputs, on_cpu + min(outputs, SUM_BYTES))

    @torch.no_grad()
    def _forward(self, network: torch.nn.Module, placement: Placement) -> None:
        settings = self.settings
        predictor = torch_predictor(network, settings, replace(placement, work=placement.network))
        predictor(torch.zeros((placement.batch, settings.inputs, *settings.roi_size), device=placement.network))
