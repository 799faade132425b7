"""Serve SAM 2 to Slicer's SmartEdit and to OHIF's point prompts."""

from collections.abc import Callable
from typing import Any, cast

from lowmem.inference.roi import roi_box
from lowmem.models.sam import SamModel
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.schema import AUTO, ModelSettings, SamSettings
from lowmem.volumes.scans import open_scan
from lowmem.volumes.volume import Volume
from lowmem_app.tasks import options
from lowmem_app.tasks.clicks import deepgrow_clicks
from lowmem_app.tasks.infer import LowmemInferTask


class SamTask(LowmemInferTask):
    """Clients send all the clicks of an object each time, so this task keeps nothing of a request for the next."""

    _own_settings = tuple(SamSettings.model_fields)

    def __init__(self, model: SamModel, app_labels: Callable[[], list[str]]) -> None:
        super().__init__(model)
        self._sam, self._app_labels = model, app_labels

    def info(self) -> dict[str, Any]:
        """Offer the labels of the app's other models, since OHIF lets its user click only on a model's labels."""
        own = list(self._sam.configured.labels)
        labels = own if "labels" in self._sam.stated else list(dict.fromkeys(self._app_labels())) or own
        return {
            "type": self._infer_type(self._sam.run_settings()),
            "dimension": 3 if self._sam.is_3d else 2,
            "labels": {name: number for number, name in enumerate(labels, start=1)},
            "description": self.description,
            "config": self.config(),
        }

    def config(self) -> dict[str, Any]:
        settings = self._sam.run_settings()
        names = ["sam_window", *["sam_plane"] * self._sam.is_3d, "largest_cc", "gpu_budget", "precision"]
        return options.option_table(settings, names, ()) | {"sam_size": str(settings.sam_size or AUTO)}

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Slicer and OHIF put the mask of a 2D model in the place of one of the file's own slices."""
        is_box_alone = bool(request.get("roi")) and "slice" not in request  # Neither of them sends that.
        return super().__call__(request if self._sam.is_3d or is_box_alone else {"sam_plane": "file"} | request)

    def general_warnings(self) -> set[str]:
        return set()

    def _prompts(self, request: dict[str, Any], settings: ModelSettings) -> tuple[Any, Any, list[str]]:
        index, roi = request.get("slice"), request.get("roi") or None
        is_2d = not self._sam.is_3d and isinstance(index, int) and index >= 0  # The stock app takes -1 for none.
        clicks = deepgrow_clicks(request, is_2d)
        if not (is_2d and roi) or any(clicks.values()):
            return clicks, roi, []
        if _is_slice_of(roi, cast(int, index), open_scan(request["image"], settings)):
            return clicks, [*roi[:4], index, index], []
        return (
            clicks,
            roi,
            [f"The mask is in the middle slice of the box, since {index} is not taken for a slice of it."],
        )


def _is_slice_of(roi: Any, index: int, scan: Volume) -> bool:
    """Return whether a request's `slice` is the index of one in its box.

    Without a click, Slicer sends no index, but the distance in mm of its red view from the origin. That view shows
    the middle of a box that has just been drawn in it.
    """
    box = Orientation.of(scan.geometry, "file").box_from_ras(roi_box(roi, scan, may_be_flat=True))
    middle = [(span.start + span.stop) / 2 for span in box]
    middle_mm = (scan.geometry.voxel_to_world @ [*middle, 1])[2]
    is_position = abs(abs(middle_mm) - index) <= (scan.geometry.spacing_mm[2] + 1) / 2
    return index in box[2] and (abs(index - middle[2]) <= 1 or not is_position)
