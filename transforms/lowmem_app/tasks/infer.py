"""Segment one scan, which is what the Run button and the interactive tools ask for."""

import logging
from pathlib import Path
from typing import Any

from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType

from lowmem import LowmemError, segment
from lowmem.inference.output import needs_layers
from lowmem.inference.resident import served_now
from lowmem.models.loading import WITHOUT_CLICKS
from lowmem.models.model import Model
from lowmem.models.pipeline import Pipeline
from lowmem.settings.layers import as_text
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.names import LAYERED, split_name
from lowmem_app.tasks import options
from lowmem_app.tasks.clicks import click_keys, deepedit_clicks, deepgrow_clicks

logger = logging.getLogger(__name__)

_SLIDING_WINDOW_OPTIONS = ("overlap", "roi_size", "speed")
_INFER_TYPES = {"none": InferType.SEGMENTATION, "labels": InferType.DEEPEDIT}  # by the setting `clicks`
PAINTED_NOTE = (
    "The model's labels may overlap, and in this mask the later ones cover the earlier. To get each whole in Slicer, "
    "set its MONAI Label file extension to .seg.nrrd, and untick the option 'painted'."
)


def _layered(mask: Path, request: dict[str, Any], compress: bool) -> Path:
    """Return the path for a mask with layers. Slicer always asks for .nrrd, but goes by the name of what it gets."""
    extension = request.get("result_extension") or LAYERED
    if extension == ".nrrd" and not compress:
        raise LowmemError("OHIF cannot show labels that overlap. Tick the option 'painted'.")
    return mask.with_name(split_name(mask)[0] + LAYERED) if extension in (".nrrd", LAYERED) else mask


def infer_tasks(models: dict[str, Model], pipelines: dict[str, Pipeline]) -> dict[str, "LowmemInferTask"]:
    """Clients run a task either with clicks or by their Run button, so a model that can do both gets two tasks."""
    tasks = {name: LowmemInferTask(each) for served in (models, pipelines) for name, each in served.items()}
    for name, model in models.items():
        if "labels" in (model.configured.clicks, model.run_settings().clicks):
            tasks.setdefault(f"{name}{WITHOUT_CLICKS}", LowmemInferTask(model, takes_clicks=False))
    return tasks


class LowmemInferTask(InferTask):
    """This task runs a model or a pipeline, and describes it to clients."""

    _own_settings: tuple[str, ...] = ()  # Only this kind of task reads them from a request.

    def __init__(self, model: Model | Pipeline, takes_clicks: bool = True) -> None:
        self.model = model
        self.stages = model.stages if isinstance(model, Pipeline) else (model,)
        self._takes_clicks = takes_clicks
        description = model.file.description if isinstance(model, Pipeline) else model.configured.description
        super().__init__(InferType.SEGMENTATION, labels=None, dimension=3, description=description)

    def is_valid(self) -> bool:
        """A model without weights counts too: clients hide an invalid one, whereas Run says what is missing."""
        return True

    def info(self) -> dict[str, Any]:
        """Describe the model as its served weights define it, which includes its type and its labels."""
        model, first, last = self.stages[-1], self.stages[0].run_settings(), self.stages[-1].run_settings()
        is_undecided = "spacing" in model.automatic and not model.weights_path()
        spacing = "the spacing that Train will choose" if is_undecided else f"{as_text(last.spacing)} mm"
        return super().info() | {
            "type": self._infer_type(first),
            "dimension": 2 if first.is_cropped and first.crop[0] == 1 else 3,
            # Clients need 1..N without the background, whatever values the model declares.
            "labels": {last.merged: 1} if last.merged else {name: n for n, name in enumerate(last.mask_labels, 1)},
            "description": self.description or f"{self.model.name}, at {spacing}",
        }

    def config(self) -> dict[str, Any]:
        """A pipeline offers the hardware options alone, since what Slicer sends back applies to all its stages."""
        model, settings, names = self.stages[0], self.stages[0].run_settings(), list(options.HARDWARE_OPTIONS)
        if len(self.stages) == 1:
            names += ["largest_cc"] if settings.is_resized else [*_SLIDING_WINDOW_OPTIONS, "largest_cc"]
            if model.serves_foreign_weights:  # Their patch is fixed, and these options save much time.
                names = [*(name for name in names if name != "roi_size"), "structures"]
                names += ["mirroring"] if settings.mirror_axes else []
                # Slicer sends these back even after a Train, when those that `labels` imply would hide a new label.
                settings = settings.model_copy(update={"structures": model.configured.structures})
        table = options.option_table(settings, options.known_options(model, names), model.automatic)
        return table | ({"painted": self._paints_by_default()} if self._has_sigmoid() else {})

    def get_path(self, validate: bool = True) -> str | None:
        if isinstance(self.model, Pipeline):
            return None
        path = self.model.weights_path() if validate else self.model.published_path
        return str(path) if path else None

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        settings, scan = self.stages[0].run_settings(), Path(request["image"])
        kind, mask = self._infer_type(settings), options.mask_path(scan, request)
        clicks, roi, warnings = self._prompts(request, settings)
        # DeepGrow's result goes into the selected segment.
        declared = options.wants_declared_values(request) and kind != InferType.DEEPGROW

        requested = options.requested_settings(request, click_keys(request), self._own_settings)
        compress = options.wants_compression(request)
        if self._has_sigmoid():
            requested.setdefault("painted", self._paints_for(request))
            if needs_layers(self.stages[-1].with_request(requested).run_settings()):
                mask = _layered(mask, request, compress)
            elif needs_layers(self.stages[-1].run_settings()):
                warnings.append(PAINTED_NOTE)
        model = self.model.with_request(requested)
        result = segment(scan, model, mask, declared_values=declared, roi=roi, clicks=clicks, compress=compress)
        logger.info("Segmented %s with %s in %.1f s", scan.name, result.weights, result.seconds)
        for warning in warnings:
            logger.warning("%s", warning)
        return str(mask), {
            "label_names": result.labels,
            "latencies": {"total": round(result.seconds, 2)},
            "weights": result.weights.name,
            "memory": result.memory,
            "warnings": [*warnings, *options.spelling_warnings(request), *result.notes],
            "centroids": {
                f"label_{result.labels[name]}": [str(number) for number in (result.labels[name], *centre)]
                for name, centre in result.centroids.items()
            },
        }

    def general_warnings(self) -> set[str]:
        """Return the warnings that say nothing of a scan, since they are about the model. Call this after a Run."""
        return {PAINTED_NOTE, *(note for stage in self.stages for note in served_now(stage).notes)}

    def _prompts(self, request: dict[str, Any], settings: ModelSettings) -> tuple[Any, Any, list[str]]:
        """Return the request's clicks, its box, and any warnings. Beside clicks, Slicer's box is meant for SAM 2."""
        if (kind := self._infer_type(settings)) == InferType.DEEPEDIT:
            clicks, warnings = deepedit_clicks(request, settings)
            return clicks, None, warnings
        if kind == InferType.DEEPGROW:
            return deepgrow_clicks(request, is_2d=settings.crop[0] == 1), None, []
        return None, request.get("roi") or None, []

    def _has_sigmoid(self) -> bool:
        return self.stages[-1].run_settings().activation == "sigmoid"

    def _paints_by_default(self) -> bool:
        """Slicer scrambles layers unless it is set to .seg.nrrd, which no request tells. So the user has to ask."""
        return self.stages[-1].stated.get("painted", True)

    def _paints_for(self, request: dict[str, Any]) -> bool:
        """Decide for a request that does not say, such as OHIF's or a batch's, by the file that it asks for."""
        if (extension := request.get("result_extension")) == LAYERED:
            return self.stages[-1].run_settings().painted
        return bool(extension) or self._paints_by_default()

    def _infer_type(self, settings: ModelSettings) -> Any:
        return _INFER_TYPES.get(settings.clicks if self._takes_clicks else "none", InferType.DEEPGROW)
