"""Run."""

import logging
from typing import Any

from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType

from lib.files import mask_path, served_file
from lib.options import option_table, requested_settings
from lowmem import segment
from lowmem.models.model import Model
from lowmem.models.settings import as_text

logger = logging.getLogger(__name__)

_OPTIONS = ("all_in_gpu", "gpu_budget", "precision", "overlap", "roi_size", "speed", "largest_cc")


class Segment(InferTask):
    def __init__(self, model: Model) -> None:
        super().__init__(InferType.SEGMENTATION, labels=None, dimension=3, description=model.configured.description)
        self._model = model

    def is_valid(self) -> bool:
        """Also without weights: clients hide an invalid model, whereas Run says what is missing."""
        return True

    def info(self) -> dict[str, Any]:
        settings = self._model.run_settings()
        is_open = "spacing" in self._model.automatic and not self._model.weights_path()
        spacing = "the spacing that Train will choose" if is_open else f"{as_text(settings.spacing)} mm"
        return super().info() | {
            # Clients need 1..N without the background, whatever values the model declares.
            "labels": settings.class_numbers,
            "description": self.description or f"{self._model.name}, at {spacing}",
        }

    def config(self) -> dict[str, Any]:
        return option_table(self._model.run_settings(), _OPTIONS, self._model.automatic)

    def get_path(self, validate: bool = True) -> str | None:
        path = self._model.weights_path() if validate else self._model.published_path
        return str(path) if path else None

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        model, scan = self._model.with_request(requested_settings(request)), served_file(request["image"])
        mask = mask_path(scan, request)
        declared_values = str(request.get("restore_label_idx")).lower() == "true"
        result = segment(scan, model, mask, declared_values=declared_values, roi=request.get("roi") or None)
        logger.info("Segmented %s with %s in %.1f s", scan.name, result.weights, result.seconds)
        return str(mask), {
            "label_names": result.labels,
            "latencies": {"total": round(result.seconds, 2)},
            "weights": result.weights.name,
            "memory": result.memory,
            "warnings": result.notes,
            "centroids": {
                f"label_{result.labels[name]}": [str(number) for number in (result.labels[name], *centre)]
                for name, centre in result.centroids.items()
            },
        }
