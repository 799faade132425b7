"""Read the clicks in a Run request, as Slicer and OHIF send them."""

from collections.abc import Mapping
from typing import Any

from lowmem import LowmemError
from lowmem.inference.clicks import BACKGROUND
from lowmem.settings.layers import setting_name
from lowmem.settings.schema import NAMES, ModelSettings
from lowmem.utils.label_names import name_key
from lowmem.utils.text import list_text
from lowmem.volumes.labels import class_named


def click_keys(request: Mapping[str, Any]) -> list[str]:
    """Return the keys that hold points. DeepEdit's clients send a list for every label of every model."""
    lists = {key: value for key, value in request.items() if isinstance(value, list) and key != "roi"}
    return [key for key, value in lists.items() if all(isinstance(point, list) for point in value)]


def deepedit_clicks(request: Mapping[str, Any], settings: ModelSettings) -> tuple[dict[str, Any], list[str]]:
    """Return the clicks by label, and a warning if some are ignored because they are on other models' labels.

    The clicks on the selected label are always kept, so that Run refuses them if the model lacks that label.
    """
    sent = {key: request[key] for key in click_keys(request) if request[key]}
    labels = (*settings.labels, BACKGROUND)
    sent |= {key: value for key, value in request.items() if key in labels and _is_meant_as_clicks(key, value)}
    unknown = [name for name in sent if not class_named(name, settings.labels) and name_key(name) != BACKGROUND]
    ignored = [name for name in unknown if name != request.get("label")]
    warnings = [f"The clicks on {list_text(ignored)} are ignored: the model has no such label."] if ignored else []
    return {name: points for name, points in sent.items() if name not in ignored}, warnings


def _is_meant_as_clicks(key: str, value: Any) -> bool:
    """Tell clicks, however ill formed, from a setting or a key of the server that shares its name with a label."""
    return bool(value) and isinstance(value, list) and key != "roi" and setting_name(key) not in NAMES


def deepgrow_clicks(request: Mapping[str, Any], is_2d: bool) -> dict[str, Any]:
    """Return the clicks inside and outside one object. OHIF sends no label or slice."""
    name, slice_index = request.get("label") or "foreground", request.get("slice")
    if not isinstance(name, str) or name_key(name) == BACKGROUND:
        raise LowmemError(f"label cannot be {name!r}. Select the segment that the clicks are for.")
    clicks = {name: request.get("foreground") or [], BACKGROUND: request.get("background") or []}
    if not is_2d or slice_index is None:
        return clicks
    return {key: _in_slice(points, slice_index) for key, points in clicks.items()}


def _in_slice(points: Any, slice_index: Any) -> Any:
    """Keep the points of one slice, since Slicer sends all for slice 0. Ill-formed ones stay, for Run to refuse."""
    if not isinstance(points, list):
        return points
    return [point for point in points if not (isinstance(point, list) and len(point) == 3 and point[2] != slice_index)]
