"""Run a pipeline one stage after another, each from the mask of the stage before."""

import tempfile
from dataclasses import replace
from functools import singledispatch
from pathlib import Path

import numpy as np

from lowmem.errors import LowmemError
from lowmem.inference.clicks import BACKGROUND
from lowmem.inference.input_modes import CentreCrops, InputMode, ObjectCrop, input_mode
from lowmem.inference.output import check_output
from lowmem.inference.request import Request
from lowmem.inference.roi import grown
from lowmem.inference.run import Segmentation, run_model
from lowmem.inference.stage_mask import StageMask
from lowmem.models.pipeline import Pipeline
from lowmem.utils.label_names import name_key
from lowmem.utils.progress import Progress, reporting
from lowmem.volumes.geometry import intersection
from lowmem.volumes.labels import class_named
from lowmem.volumes.volume import Volume

_MARGIN = 10  # The next stage gets this many of its voxels around what has been found.


def run_pipeline(volume: Volume, pipeline: Pipeline, request: Request) -> Segmentation:
    for stage in pipeline.stages:  # Missing weights are reported before the first stage takes its time.
        stage.served_path()
    check_output(request.output, request.format, pipeline.stages[-1].run_settings())
    results: list[Segmentation] = []

    def describe() -> Progress:
        """There is no time left to give, since each stage's work depends on what the one before has found."""
        done, total = len(results), len(pipeline.stages)
        current = pipeline.stages[min(done, total - 1)].name
        return Progress(f"Stages of {volume.path.name}", done, total, None, current=current)

    with tempfile.TemporaryDirectory(prefix="lowmem-") as folder, reporting(describe) as tell:
        for number, stage in enumerate(pipeline.stages):
            asked = replace(request, pipeline_largest_cc=pipeline.file.largest_cc)
            if number < len(pipeline.stages) - 1:
                asked = Request(Path(folder) / f"{number}.nrrd", request.box, request.clicks)
                # The next stage starts from a plain mask, even if this one's labels overlap.
                stage = replace(stage, requested=stage.requested | {"painted": True})
            if results:
                before = StageMask(results[-1].path, list(results[-1].labels))
                if (following := _next_request(input_mode(stage.run_settings()), before, asked, volume)) is None:
                    raise LowmemError(
                        f"{pipeline.stages[number - 1].name} has found nothing in {volume.path.name} for {stage.name} "
                        "to start from, so no mask was made."
                    )
                asked = following
            results.append(run_model(volume, stage, asked))
            tell()
    return replace(
        results[-1],
        seconds=sum(result.seconds for result in results),
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        memory=max((result.memory for result in results), key=lambda memory: list(memory["planned"].values())),
    )


@singledispatch
def _next_request(mode: InputMode, before: StageMask, request: Request, volume: Volume) -> Request | None:
    """Give a stage what it needs of the mask `before`, by default its bounds. Return None if the mask has nothing."""
    if (bounds := before.bounds()) is None:
        return None
    box = grown(bounds, _MARGIN * max(mode.settings.spacing), volume.geometry.in_ras_order())
    clicks = request.clicks if mode.settings.click_channels else {}
    return replace(request, box=intersection(box, request.box or box), clicks=clicks)


@_next_request.register
def _with_centres(mode: CentreCrops, before: StageMask, request: Request, volume: Volume) -> Request | None:
    labels = mode.settings.labels
    clicks = {name: np.zeros((0, 3), int) for name in labels}
    for name, centre in before.centres().items():
        if number := class_named(name, labels):
            clicks[list(labels)[number - 1]] = centre[None]
    return replace(request, clicks=clicks) if any(map(len, clicks.values())) else None


@_next_request.register
def _with_seeds(mode: ObjectCrop, before: StageMask, request: Request, volume: Volume) -> Request | None:
    name = next((name for name in request.clicks if name_key(name) != BACKGROUND), before.names[0])
    seeds = np.concatenate([before.seeds(), *([request.clicks[name]] if name in request.clicks else [])])
    return replace(request, clicks=request.clicks | {name: seeds}, clicks_reach_across=True) if len(seeds) else None
