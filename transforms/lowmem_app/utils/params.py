"""Check the JSON and the names that a request sends, and make values fit for the JSON of a record or a reply."""

import json
import math
import re
from typing import Any

from fastapi import HTTPException

MOST_BYTES = 2**20
MOST_LEVELS = 32
_MOST_STORED_LEVELS = 100  # MONAI Label reads no records that are nested deeper than 200


def parse_params(text: str | bytes | None) -> dict[str, Any]:
    """Parse a request's JSON object. Refuse one that could not be stored, or sent back in a reply."""
    if len(text or "") > MOST_BYTES:
        raise too_large()
    too_deep = HTTPException(400, f"params is nested too deeply. The limit is {MOST_LEVELS} levels.")
    try:
        options = json.loads(text or "{}")
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HTTPException(400, f"params is not JSON ({error}).") from error
    if not isinstance(options, dict):
        raise HTTPException(400, "params must be a JSON object.")
    if _nesting_depth(options) > MOST_LEVELS:
        raise too_deep
    for key, value in options.items():
        try:
            json.dumps({key: value}, allow_nan=False, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            fault = error.object[error.start]
            raise HTTPException(400, f"{key!r} in params holds {fault!r}, which is no Unicode character.") from error
        except ValueError as error:
            raise HTTPException(400, f"{key!r} in params holds NaN or infinity. Give a number, or null.") from error
    return options


def too_large() -> HTTPException:
    return HTTPException(413, f"params is too large. The limit is {MOST_BYTES // 2**20} MiB.")


def _nesting_depth(value: Any) -> int:
    levels, containers = 0, [value]
    while containers and levels <= MOST_LEVELS:
        children = (child for each in containers for child in (each.values() if isinstance(each, dict) else each))
        levels, containers = levels + 1, [child for child in children if isinstance(child, dict | list)]
    return levels


def as_strict_json(value: Any, levels: int = _MOST_STORED_LEVELS) -> Any:
    """Copy a value, with null for NaN, infinity and what is nested too deeply, and "?" for a lone surrogate."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict | list | tuple) and not levels:
        return None
    if isinstance(value, dict):
        return {as_strict_json(key): as_strict_json(each, levels - 1) for key, each in value.items()}
    return [as_strict_json(each, levels - 1) for each in value] if isinstance(value, list | tuple) else value


def require_plain_names(**names: Any) -> None:
    for key, name in names.items():
        if name and not (isinstance(name, str) and is_plain_name(name)):
            raise HTTPException(400, f"{key} cannot be {name!r}. Give a short name, and no path.")


def is_plain_name(name: str) -> bool:
    is_path = re.search(r"[/\\\0]|^\.|^[A-Za-z]:", name)
    return not is_path and len(name.encode(errors="replace")) <= 240
