"""How unsure a model is of a scan: a Run whose windows are voted on by several thinned networks."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from lowmem.cache.store import Cache
from lowmem.devices.placement import Placement
from lowmem.inference.input_modes import Sight
from lowmem.inference.planning import RunPlanner, blended_head
from lowmem.inference.predict import load_network, model_input
from lowmem.inference.scan_checks import check_scan
from lowmem.memory.job import start_job
from lowmem.models.model import Model
from lowmem.networks.mc_dropout import MCDropout
from lowmem.postprocessing.restore import classes_of
from lowmem.settings.schema import RunSettings
from lowmem.sliding_window.blending import Cell
from lowmem.sliding_window.predictors import TorchPredictor
from lowmem.utils.progress import with_progress
from lowmem.volumes.files import open_volume
from lowmem.volumes.geometry import whole

MOST_SAMPLES = 20


def uncertainty(scan: Path, model: Model, samples: int) -> float:
    """The entropy of the votes for a voxel's class, in nats, averaged over the scan. Where all agree it is 0."""
    volume, served = open_volume(scan), model.served()
    settings = served.settings.model_copy(
        update={"overlap": 0.0, "speed": "normal", "precision": "fp32", "sw_batch_size": 1, "largest_cc": False}
        | {"blending": "constant"}
    )
    check_scan(volume, settings)
    planner = partial(RunPlanner, settings, [volume.geometry])
    with (
        Cache(settings.cache_dir, settings.cache_limit) as cache,
        start_job(settings, planner, cache.root, lasting=True) as job,  # no Run is to wait for it
    ):
        network = load_network(served).eval()
        dropout, image = (
            MCDropout(network, samples, settings.seed),
            model_input(cache.scan_of(volume), settings, job.fallback),
        )
        windows = (sight := Sight.of(image, settings)).windows
        stream = sight.stream(
            lambda placement: _Vote(network, placement, settings, dropout),
            lambda cell, _: cell.without_repeats(windows.region).logits.sum().item(),
        )
        with closing(stream.results(job.fallback, cache.root)) as sums:
            total = sum(with_progress(sums, len(windows), f"Scoring {scan.name}"))
    return total / math.prod(map(len, windows.region))


class _Vote(TorchPredictor):
    """Gives a window's entropy in place of its logits. A vote takes a byte a voxel, however many classes there are."""

    def __init__(
        self, network: torch.nn.Module, placement: Placement, settings: RunSettings, dropout: MCDropout
    ) -> None:
        super().__init__(network, replace(placement, work=placement.network), blended_head(settings), settings.classes)
        self._own_head, self.head = self.head, None
        self._dropout = dropout

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        votes = [self._vote(windows, sample) for sample in range(self._dropout.samples)]
        entropy = torch.zeros_like(votes[0], dtype=torch.float32)
        for vote in votes:
            agreeing = torch.zeros_like(vote)
            for other in votes:
                agreeing += other == vote
            entropy -= (agreeing / len(votes)).log_()
        return entropy.div_(len(votes))[None, None]

    def _vote(self, windows: torch.Tensor, sample: int) -> torch.Tensor:
        self._dropout.chosen, size = sample, tuple(windows.shape[2:])
        (output,) = super().__call__(windows)
        return classes_of(Cell(whole(size), output), size, self._own_head).to(torch.uint8)
