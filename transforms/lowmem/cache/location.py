"""Where the cache is kept."""

from pathlib import Path

import platformdirs


def cache_folder(stated: Path | None) -> Path:
    return stated or platformdirs.user_cache_path("radiology_lowmem", appauthor=False)
