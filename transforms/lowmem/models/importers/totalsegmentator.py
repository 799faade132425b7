"""Import totalsegmentator models."""

from pathlib import Path

from lowmem.models.imported import ImportedModel


def find(source: str, app_dir: Path) -> ImportedModel | None:
    """Return the model of this name or path, or None if it is of another kind."""
    return None
