"""Find nnU-Net's results folders, and the checkpoints of their folds."""

import re
from collections.abc import Sequence
from pathlib import Path

from lowmem.errors import LowmemError
from lowmem.models.importers.folders import folder_of
from lowmem.models.importers.nnunet_plans import PLANS
from lowmem.utils.text import list_text

FINAL, BEST = "checkpoint_final.pth", "checkpoint_best.pth"
_FIVE_FOLDS = ("0", "1", "2", "3", "4")
_FOLD = re.compile(r"fold_(\d+|all)")
_V1_PLANS = "plans.pkl"
_DEPTHS = ("", "*/", "*/*/")  # from a results folder, from its Dataset folder, and from nnUNet_results


def fold_of(folder: Path) -> str | None:
    return match[1] if (match := _FOLD.fullmatch(folder.name)) else None


def find_results(path: Path) -> Path | None:
    """Return the one results folder that is `path`, lies in it or is zipped in it. Return None if there is none."""
    if (root := folder_of(path, PLANS, _V1_PLANS)) is None:
        return None
    for depth in _DEPTHS:
        # The folders of nnU-Net's predictions have plans as well, but no folds.
        planned = sorted(file.parent for file in root.glob(depth + PLANS))
        if trained := [folder for folder in planned if _folds_in(folder)]:
            return _choose(trained, path)
        if planned and not depth:
            raise LowmemError(f"{path} has nnU-Net's {PLANS}, but no weights. They belong in fold_0/{FINAL}.")
        if any(root.glob(f"{depth}fold_*/checkpoint_*.pth")):
            raise LowmemError(f"{path} has nnU-Net's checkpoints, but no {PLANS} beside the folders of their folds.")
        if any(root.glob(depth + _V1_PLANS)) or any(root.glob(f"{depth}*/{_V1_PLANS}")):
            raise LowmemError(
                f"{path} holds a model of nnU-Net v1, whose {_V1_PLANS} could run any code. Only models of "
                "nnU-Net v2 can be run here."
            )
    return None


def _choose(folders: Sequence[Path], source: Path) -> Path:
    """Return the only folder, or the cascade if the only other one is its first stage."""
    names = [folder.name.rpartition("__") for folder in folders]
    is_cascade = [name[2] for name in names] == ["3d_cascade_fullres", "3d_lowres"] and names[0][0] == names[1][0]
    if len(folders) > 1 and not (is_cascade and folders[0].parent == folders[1].parent):
        raise LowmemError(
            f"{source} holds several nnU-Net models. Give one of them: {list_text([*map(str, folders)])}."
        )
    return folders[0]


def previous_stage_folder(folder: Path, configuration: str) -> Path:
    """Return the folder beside `folder` with the cascade's previous stage, preferably by the same trainer and plans."""
    wanted = f"{folder.name.rpartition('__')[0]}__{configuration}"
    found = sorted(each for each in folder.parent.iterdir() if each.name.endswith(f"__{configuration}"))
    found = [each for each in found if each.name == wanted] or found
    if len(found) != 1:
        raise LowmemError(
            f"{folder} is the second stage of a cascade, and needs the mask of {configuration}. Put that model's "
            f"folder beside it, as {wanted}."
        )
    return found[0]


def _folds_in(folder: Path) -> list[str]:
    return sorted(fold for each in folder.glob("fold_*") if each.is_dir() and (fold := fold_of(each)))


def find_checkpoints(folder: Path, folds: Sequence[str], name: str | None = None) -> tuple[list[Path], list[str]]:
    """Return a checkpoint for each of `folds`, and notes for the user. A `name` replaces the final checkpoint's.

    No `folds` means 0 to 4, as for nnUNetv2_predict. Where that would fail, those that there are take their place.
    """
    names, present = [name] if name else [FINAL, BEST], _folds_in(folder)
    found = {
        fold: file for fold in present for each in names[::-1] if (file := folder / f"fold_{fold}" / each).is_file()
    }
    numbered = [fold for fold in found if fold != "all"]
    chosen = list(folds) or [fold for fold in numbered if fold in _FIVE_FOLDS] or numbered or ["all" if found else "0"]
    if missing := [fold for fold in chosen if fold not in found]:
        advice = f"Set 'folds' to some of {list_text(found)}." if found else "No fold has one. Copy the model again."
        raise LowmemError(f"{folder} has no fold_{missing[0]}/{names[0]}. {advice}")
    notes = []
    if unfinished := [fold for fold in chosen if found[fold].name != names[0]]:
        notes.append(f"{folder.name} has no {FINAL} for fold {list_text(unfinished)}, so {BEST} is used.")
    # Many models are trained on one fold only, but two to four suggest that some were lost.
    is_partial = len(chosen) > 1 or len(set(present) & set(_FIVE_FOLDS)) > 1
    if not folds and is_partial and chosen != list(_FIVE_FOLDS):
        notes.append(f"{folder.name} lacks some of nnU-Net's five folds, so it runs with fold {list_text(chosen)}.")
    return [found[fold] for fold in chosen], notes
