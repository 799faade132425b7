"""Find the importer for a model's name or path."""

from pathlib import Path

from lowmem.models.foreign import ForeignModel
from lowmem.models.importers import auto3dseg, bundle, nnunet, totalsegmentator

_IMPORTERS = (totalsegmentator, nnunet, bundle, auto3dseg)


def find_foreign(source: str, app_dir: Path) -> ForeignModel | None:
    """Return the model of another program that `source` names, if it names one."""
    return next(filter(None, (importer.find(source, app_dir) for importer in _IMPORTERS)), None)
