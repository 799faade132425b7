"""Choose the cache's folder: the one that the user has set, or the platform's own for caches."""

from pathlib import Path

import platformdirs


def cache_folder(stated: Path | None) -> Path:
    return stated or platformdirs.user_cache_path("radiology_lowmem", appauthor=False)
