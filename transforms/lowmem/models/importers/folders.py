"""Read what the folders of foreign models have in common: zips, names and a licence."""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lowmem.cache.location import cache_folder
from lowmem.errors import LowmemError
from lowmem.utils.archives import unzipped
from lowmem.utils.label_names import name_key
from lowmem.utils.text import list_text

_LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "docs/license.txt")


def folder_of(path: Path, *marks: str) -> Path | None:
    """Return `path` if it is a folder. A zip is unpacked in the cache, if the name of a file in it ends in a mark."""
    if path.suffix.lower() == ".zip" and path.is_file():
        # A zip that cannot be read is left for `unzipped` to explain.
        with suppress(zipfile.BadZipFile, ValueError, OSError), zipfile.ZipFile(path) as zipped:
            if not any(name.replace("\\", "/").endswith(marks) for name in zipped.namelist()):
                return None
        return unzipped(path, cache_folder(None) / "unzipped")
    return path if path.is_dir() else None


def only_one(found: Sequence[Path], folder: Path) -> Path | None:
    """Return the model that has been found in `folder`, if there is one. Several are refused."""
    if len(found) > 1:
        names = [path.relative_to(folder).as_posix() for path in found]
        raise LowmemError(f"{folder} holds several models. Name one of them: {list_text(names)}.")
    return found[0] if found else None


def name_after(stem: str, weights: Path | None = None) -> str:
    """Name a model after its folder. Weights such as model_lowres.pt add their own ending."""
    ending = weights.stem.removeprefix("model").strip("_-") if weights else ""
    return re.sub(r"[^\w.-]", "_", "_".join(filter(None, [stem, ending]))).lstrip(".-") or "model"


def named_labels(names: Mapping[int, object], values: Iterable[tuple[int, int]]) -> dict[str, int]:
    """Return labels for pairs of a key of `names` and a value. One without a name of its own is called by its value."""
    labels: dict[str, int] = {}
    for key, value in values:
        name = str(names.get(key) or "").strip()
        is_taken = name_key(name) in ("", "background", *map(name_key, labels))
        labels[f"{name or 'label'}_{value}" if is_taken else name] = value
    return labels


def licence_in(folder: Path) -> str:
    """Return the title of the licence that lies in `folder`, or nothing."""
    for name in _LICENCE_FILES:
        with suppress(OSError), (folder / name).open(encoding="utf-8-sig", errors="replace") as file:
            title = re.search(r"(\w.{0,80})(?:\s+Version ([\d.]+))?", file.read(1000))
            return " ".join(filter(None, title.groups())).strip() if title else ""
    return ""
