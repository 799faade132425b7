"""A pipeline's Run: one stage after another, each from the mask of the one before."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from lowmem.errors import LowmemError
from lowmem.inference.clicks import BACKGROUND
from lowmem.inference.handover import StageMask
from lowmem.inference.roi import grown
from lowmem.inference.run import Request, Segmentation, run_model
from lowmem.models.pipeline import Pipeline
from lowmem.settings.schema import RunSettings
from lowmem.utils.label_names import name_key
from lowmem.volumes.geometry import common_part
from lowmem.volumes.labels import class_named
from lowmem.volumes.volume import Volume

_MARGIN = 10  # of the next stage's voxels, around what has been found


def run_pipeline(volume: Volume, pipeline: Pipeline, order: Request) -> Segmentation:
    for stage in pipeline.stages:  # missing weights are reported before the first stage takes its time
        stage.served_path()
    results: list[Segmentation] = []
    with tempfile.TemporaryDirectory(prefix="lowmem-") as folder:
        for number, stage in enumerate(pipeline.stages):
            own = replace(order, as_one=pipeline.file.largest_cc)
            if number < len(pipeline.stages) - 1:
                own = Request(Path(folder) / f"{number}.nrrd", order.box, order.clicks)
            if (asked := _following(results[-1], own, volume, stage.run_settings()) if results else own) is None:
                raise LowmemError(
                    f"{pipeline.stages[number - 1].name} has found nothing in {volume.path.name} for {stage.name} to "
                    "start from, so no mask was made."
                )
            results.append(run_model(volume, stage, asked))
    return replace(
        results[-1],
        seconds=sum(result.seconds for result in results),
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        memory=max((result.memory for result in results), key=lambda memory: list(memory["planned"].values())),
    )


def _following(before: Segmentation, order: Request, volume: Volume, settings: RunSettings) -> Request | None:
    """None if the mask `before` gives a stage with these settings nothing to go on."""
    found, names = StageMask(before.path), list(before.labels)
    if settings.clicks == "centre":
        clicks = {name: np.zeros((0, 3), int) for name in settings.labels}
        for value, centre in found.centres().items():
            if number := class_named(names[value - 1], settings.labels):
                clicks[list(settings.labels)[number - 1]] = centre[None]
        return replace(order, clicks=clicks) if any(map(len, clicks.values())) else None
    if settings.clicks == "object":
        name = next((name for name in order.clicks if name_key(name) != BACKGROUND), names[0])
        seeds = np.concatenate([found.seeds(), *([order.clicks[name]] if name in order.clicks else [])])
        return replace(order, clicks=order.clicks | {name: seeds}, is_seeded=True) if len(seeds) else None
    if (bounds := found.bounds()) is None:
        return None
    box = grown(bounds, _MARGIN * max(settings.spacing), volume.geometry.in_ras_order())
    return replace(
        order, box=common_part(box, order.box or box), clicks=order.clicks if settings.click_channels else {}
    )
