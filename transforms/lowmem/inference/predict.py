"""The one Run path, which validation takes as well."""

from collections.abc import Iterator
from contextlib import closing

import torch

from lowmem.cache.entry import Entry
from lowmem.inference.blending import Blender
from lowmem.inference.restore import Block, restore
from lowmem.inference.windows import WindowPlan
from lowmem.memory.placement import Placement
from lowmem.memory.shelf import Shelf
from lowmem.models.model import Served
from lowmem.models.network import build_network, logits_of
from lowmem.models.settings import Settings
from lowmem.prefetch import prefetch
from lowmem.progress import with_progress
from lowmem.transforms.model_input import ModelInput

# Overlap that waits for later windows goes to disk beyond this.
SHELF_BYTES = 256 * 2**20


def load_network(served: Served) -> torch.nn.Module:
    network = build_network(served.settings)
    served.checkpoint.load_into(network)
    return network.to(Placement.of(served.settings).network)


@torch.no_grad()
def predict(scan: Entry, network: torch.nn.Module, settings: Settings) -> Iterator[Block]:
    """Yield the mask block by block. `network` is on its device already."""
    placement = Placement.of(settings)
    image = ModelInput.of(scan, settings, placement.work)
    plan = WindowPlan.over(image.grid.shape, settings.roi_size, settings.overlap)
    # Reading ahead pays when the CPU would otherwise wait for the card.
    workers = settings.workers if placement.work != placement.network else 0
    windows = prefetch(lambda index: image.read(plan.box(index), placement.work), plan, workers)
    network.eval()
    with closing(windows), Shelf(SHELF_BYTES, scan.folder.parent) as shelf:
        blender = Blender(plan, settings.classes, placement.work, shelf)
        for index in with_progress(plan, len(plan), f"Windows of {scan.source.name}"):
            window = next(windows)[None, None].to(placement.network)
            cell = blender.add(index, logits_of(network, window, settings.classes)[0])
            block = restore(cell, image.grid)
            if block.classes.size:
                yield block
