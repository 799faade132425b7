"""Plan the memory of a Run of SAM 2, which follows from the network, the size of its images and one slice."""

import math
from collections.abc import Sequence

from lowmem.cache.arrays import caching_peak_bytes
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.budget import Budget
from lowmem.memory.plan import Plan, Planner, split_gpu_peak, with_overhead
from lowmem.models.sam import SamModel
from lowmem.networks.sam import Sam
from lowmem.postprocessing.components import component_bytes
from lowmem.postprocessing.slabs import slab_bytes
from lowmem.utils.units import MIB
from lowmem.volumes.geometry import Geometry

SPILL_BYTES = 16 * MIB  # So much of the slices' logits waits in RAM, and as much of the mask.
# The peak is in the first stage of the image encoder, which has a token for 16 pixels. Each takes so many floats for
# each channel. Attention is computed in tiles, so the later stages and the memory take less.
_FLOATS_PER_CHANNEL = 16
_STATE_BYTES_PER_PIXEL = 96  # for the features and the memory bank, with their copies


class SamPlanner(Planner):
    """One plan serves all of `scans`, whose geometries are in file order."""

    title = "Run"
    trains = False
    work_stages = ("preprocessing", "restoring")

    def __init__(self, model: SamModel, network: Sam, scans: Sequence[Geometry], budget: Budget) -> None:
        super().__init__(model.run_settings(), budget)
        self._is_3d = False  # It has no 3D convolutions.
        self.size = model.image_size
        self._weights = sum(each.nbytes for each in network.state_dict().values())
        self._activations = 4 * _FLOATS_PER_CHANNEL * network.width * self.size**2 // 16
        self._caching = max(map(caching_peak_bytes, scans))
        self._data = max(self._slice_bytes(scan) for scan in scans) + _STATE_BYTES_PER_PIXEL * self.size**2

    def choose(self) -> Plan:
        return self._first_fit_or_cpu(self._on_one_device(self._fastest(1)))

    def plan_for(self, placement: Placement) -> Plan:
        # While the network is loaded, its weights are held twice.
        ram, gpu = {"weights": self._weights, "data": self._data + 2 * SPILL_BYTES}, {}
        if placement.network == CPU:
            ram["activations"] = self._activations
        else:
            gpu = split_gpu_peak(self._weights + self._activations, weights=self._weights)
        return Plan(placement, gpu, with_overhead(ram, max(self._caching, self._weights)), SPILL_BYTES, 0, SPILL_BYTES)

    def _size_text(self) -> str:
        return f"sam_size {self.size}"

    def _slice_bytes(self, scan: Geometry) -> int:
        """Count a slice in floats with its copies, and a slab of the mask."""
        widest_slice = math.prod(sorted(scan.shape)[1:])
        return 24 * widest_slice + slab_bytes(scan) + self.settings.largest_cc * component_bytes(scan.shape)
