"""Choose the cases that are held out.

Training goes on from the served weights, so a case that they have seen would flatter the score.
The split is therefore stored, and only new cases are dealt out.
"""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from lowmem.cache.keys import digest
from lowmem.errors import LowmemError
from lowmem.models.model import Model
from lowmem.utils.atomic import write_json
from lowmem.volumes.names import scan_name

logger = logging.getLogger(__name__)

FORMAT = 1
FEWEST_TO_HOLD_OUT = 3


def split_path(model: Model) -> Path:
    return model.run_dir / "split.json"


def trained_names(path: Path) -> set[str] | None:
    """Return the names of the training cases in the split at `path`, or None if no split is stored."""
    return set(_read(path)["train"]) if path.is_file() else None


def held_out_names(names: Sequence[str], val_split: float, path: Path, empty: Collection[str] = ()) -> set[str]:
    """Choose from `names`, keeping to the split stored at `path`, and store the outcome there.

    The `empty` cases give no score. If only empty cases are held out, a new case that has labels joins them.
    """
    stored: dict = _read(path) if path.is_file() else {"val_split": val_split, "train": [], "validation": []}
    trained, validated = set(stored["train"]), set(stored["validation"])
    wanted = min(max(round(len(names) * val_split), 1), len(names) - 1) if len(names) >= FEWEST_TO_HOLD_OUT else 0

    ranked = sorted(names, key=lambda name: (name not in validated, name in trained, digest(name)))
    if stored["val_split"] == val_split and wanted:
        # Keep the earlier choices, and take new ones only from the cases that were never trained on.
        unseen, kept = len(set(names) - trained), len(validated.intersection(names))
        wanted = min(max(min(wanted, unseen), kept, 1), len(names) - 1)
    held_out = set(ranked[:wanted])
    labelled = [name for name in ranked if name not in empty]
    if held_out and held_out.isdisjoint(labelled) and len(labelled) > 1 and labelled[0] not in trained:
        held_out.add(labelled[0])
    if moved := sorted(held_out & trained):
        logger.warning("Now held out, though earlier runs trained on them: %s. Dice may flatter.", ", ".join(moved))

    trained = (trained | set(names)) - held_out
    validated = (validated | held_out) - trained
    sides = {"train": sorted(trained), "validation": sorted(validated)}
    write_json(path, {"format": FORMAT, "val_split": val_split, **sides})
    return held_out


def _read(path: Path) -> dict:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise LowmemError(f"{path} is in format {stored['format']}, from a newer radiology_lowmem. Please upgrade.")
        sides = {side: list(map(scan_name, stored[side])) for side in ("train", "validation")}
        return sides | {"val_split": stored["val_split"]}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LowmemError(f"{path} is damaged ({error!r}). Move it away to have the cases split anew.") from error
