"""The clicks in a request, as Slicer and OHIF send them."""

from collections.abc import Mapping
from typing import Any

from lowmem import LowmemError
from lowmem.inference.clicks import BACKGROUND
from lowmem.settings.layers import setting_name
from lowmem.settings.schema import NAMES, Settings
from lowmem.utils.label_names import name_key
from lowmem.volumes.labels import class_named, listing


def click_keys(request: Mapping[str, Any]) -> list[str]:
    """DeepEdit's clients send a list of points under the name of every label of every model."""
    return [
        key
        for key, value in request.items()
        if isinstance(value, list) and all(isinstance(point, list) for point in value) and key != "roi"
    ]


def clicks_on_labels(request: Mapping[str, Any], settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """With a warning of those on other models' labels. Those on the selected label are kept, to be refused."""
    sent = {key: request[key] for key in click_keys(request) if request[key]}
    sent |= {
        key: value for key, value in request.items() if key in (*settings.labels, BACKGROUND) and _is_meant(key, value)
    }
    own = {
        name: points
        for name, points in sent.items()
        if class_named(name, settings.labels) or name_key(name) == BACKGROUND or name == request.get("label")
    }
    others = [name for name in sent if name not in own]
    return own, [f"The clicks on {listing(others)} are ignored: the model has no such label."] * bool(others)


def _is_meant(key: str, value: Any) -> bool:
    """As clicks, however ill formed, and not as the setting or the server's key that a label may share a name with."""
    return bool(value) and isinstance(value, list) and key != "roi" and setting_name(key) not in NAMES


def clicks_on_object(request: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """`settings` are those of the model that gets them. OHIF names no label and no slice."""
    name, at = request.get("label") or "foreground", request.get("slice")
    if not isinstance(name, str) or name_key(name) == BACKGROUND:
        raise LowmemError(f"label cannot be {name!r}. Select the segment that the clicks are for.")
    clicks = {name: request.get("foreground") or [], BACKGROUND: request.get("background") or []}
    if settings.crop[0] != 1 or at is None:
        return clicks
    return {key: _in_slice(points, at) for key, points in clicks.items()}


def _in_slice(points: Any, at: Any) -> Any:
    """For slice 0, Slicer sends those of all slices. What is no point is left to be refused."""
    if not isinstance(points, list):
        return points
    return [point for point in points if not (isinstance(point, list) and len(point) == 3 and point[2] != at)]
