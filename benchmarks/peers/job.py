"""Describe a peer's job, and let the peer tell the launcher when its imports and its work are done."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

READY, DONE = "peer is ready", "peer is done"


@dataclass(frozen=True)
class Job:
    """A job names a peer's files and settings. The peer may use its working directory as scratch space."""

    scan: str
    label: str
    mask: str
    network: dict[str, Any]
    weights: str
    spacing_mm: float
    patch_side: int
    overlap: float

    @property
    def classes(self) -> int:
        return self.network["out_channels"]


def serve(work: Callable[[Job, torch.nn.Module], object]) -> None:
    """Do the job. The network is built before the clock starts, as in the stock server; ours builds on the clock."""
    job = Job(**json.loads(Path(sys.argv[1]).read_bytes()))
    network = ConfigParser({"network": job.network}).get_parsed_content("network").eval()
    network.load_state_dict(torch.load(job.weights))
    print(READY, flush=True)
    input()  # The launcher answers once it has started its clock.
    print(f"\n{DONE} {json.dumps(work(job, network))}", flush=True)
