"""Declare the arguments and the help of every command. No other library is imported, so help is quick."""

import argparse
from importlib import metadata
from pathlib import Path
from typing import Any

from lowmem.cli.archive_parser import add_archive_command
from lowmem.cli.serve_parser import add_serve_options
from lowmem.settings.mask_formats import ENDINGS

_STUDIES = "a studies folder, or a data set such as nnU-Net's or the Decathlon's"
_MODEL = (
    "a model's name, such as totalsegmentator, its YAML file, a .pt file that Train wrote, "
    "or the folder of an nnU-Net model, a MONAI bundle or an Auto3DSeg model"
)
_SEVERAL = "; repeat it for more; default: segmentation"
_SET = "change a setting, as in --set device=cpu; repeat it for more (docs/reference/settings.md lists them)"


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of `lowmem`. Its result's `command` names the module of this package that does the work."""
    parser = argparse.ArgumentParser("lowmem", description="Train and run segmentation models in little memory.")
    parser.add_argument("--version", action="version", version=f"lowmem {_version()}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")

    text = "Start the server for Slicer and the browser."
    add_serve_options(_add_command(commands, "serve", text, needs_model=False, takes_several_models=True))

    _add_segment_options(_add_command(commands, "segment", "Write a mask for each scan."))

    text = "Write the volume and the intensities of each structure in masks that exist."
    stats = _add_command(commands, "stats", text, needs_model=False)
    text = "files or folders, as for segment; without --masks, folders of labelled scans, as for train"
    stats.add_argument("scans", nargs="+", type=Path, metavar="SCAN", help=text)
    stats.add_argument("--masks", type=Path, metavar="PATH", help="the folder of their masks, or the mask of one scan")
    stats.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .csv or .json file")

    _add_train_options(_add_command(commands, "train", "Train a model on labelled scans and publish its weights."))

    text = "Score a model or its masks on labelled scans, or compare two weights."
    _add_evaluate_options(_add_command(commands, "evaluate", text))

    restore = _add_command(commands, "restore", "Go back to a model's earlier weights.", takes_weights=False)
    which = restore.add_mutually_exclusive_group()
    which.add_argument("weights", nargs="?", type=Path, help="a weights file; default: the one that was in use before")
    which.add_argument("--list", action="store_true", help="list the kept weights and their scores, the latest first")
    which.add_argument("--imported", action="store_true", help="go back to the model that was imported")

    export = _add_command(commands, "export", "Write a model to one file that describes itself, to give to others.")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a new file, ending in .pt")

    plan = _add_command(commands, "plan", "Show the patch size, the GPU memory and the RAM of a Run and a Train.")
    text = "files or folders, of which only the headers are read; default: a CT of 512x512x500 voxels"
    plan.add_argument("scans", nargs="*", type=Path, metavar="SCAN", help=text)
    plan.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")

    text = "List the models that can run, or show one with its structures and their values."
    models = _add_command(commands, "models", text, needs_model=False)
    models.add_argument("name", nargs="?", metavar="NAME_OR_PATH", help="the model to show, as for --model")
    models.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    models.add_argument("--download", action="store_true", help="download the weights that the model lacks")

    add_archive_command(commands)

    _add_command(commands, "doctor", "Check the GPU, the packages, the RAM and the cache's disk.", needs_model=False)

    text = "Try Run and Train on a synthetic scan, and print a report to paste into a bug report."
    selftest = commands.add_parser("selftest", help=text, description=text)
    selftest.set_defaults(set=[])
    selftest.add_argument("--device", default="auto", help="auto (default), cpu, cuda, or one GPU such as cuda:1")

    text = "List, fill or empty the disk cache."
    cache = commands.add_parser("cache", help=text, description=text)
    actions = cache.add_subparsers(title="actions", dest="action", required=True, metavar="ACTION")
    _add_command(actions, "list", "Show what is cached.", needs_model=False)
    text = "Cache scans and labels ahead of time. With --model, measure their intensities too."
    prepare = _add_command(actions, "prepare", text, needs_model=False)
    prepare.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="scans, or folders of scans and labels")
    text = "Delete every cached copy that is not in use. Scans and labels stay as they are."
    _add_command(actions, "clear", text, needs_model=False)
    return parser


def _add_command(
    commands: Any,
    name: str,
    summary: str,
    needs_model: bool = True,
    takes_weights: bool = True,
    takes_several_models: bool = False,
) -> argparse.ArgumentParser:
    """Add a command with the options that choose a model and its settings."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(chosen_weights=None)
    action, text = ("append", _MODEL + _SEVERAL) if takes_several_models else ("store", _MODEL)
    parser.add_argument("--model", action=action, required=needs_model, metavar="NAME_OR_FILE", help=text)
    if needs_model and takes_weights:
        text = "use these weights, or start training from them, in place of the published ones"
        parser.add_argument("--weights", dest="chosen_weights", type=Path, metavar="FILE", help=text)
    text = "the folder that holds model/ (weights) and models/ (model files); default: the current folder"
    parser.add_argument("--app", type=Path, default=Path(), metavar="DIR", help=text)
    parser.add_argument("--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help=_SET)
    return parser


def _add_segment_options(parser: argparse.ArgumentParser) -> None:
    text = "NIfTI, Analyze, NRRD or MetaImage files, or folders with such files or with DICOM at any depth"
    parser.add_argument("scans", nargs="+", type=Path, metavar="SCAN", help=text)
    text = "a folder for the masks or, for one scan, a .nii.gz, .nii, .nrrd, .seg.nrrd or .dcm file"
    parser.add_argument("-o", "--output", type=Path, required=True, help=text)
    text = "the masks' format; default: that of each scan, or NRRD for DICOM"
    parser.add_argument("--format", choices=ENDINGS, help=text)
    text = "write NAME.nii.gz for each structure into the --output folder or, for several scans, into a folder for each"
    parser.add_argument("--per-structure", action="store_true", help=text)
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace masks that exist")
    existing.add_argument("--resume", action="store_true", help="skip scans that have a mask (default under torchrun)")
    parser.add_argument("--preview", action="store_true", help="also draw three planes of a mask in NAME.preview.png")
    # Scripts may abbreviate --preview like this, which --per-structure would make ambiguous.
    parser.add_argument("--p", dest="preview", action="store_true", help=argparse.SUPPRESS)
    text = "write the volume and the intensities of each structure into this .csv or .json file"
    parser.add_argument("--statistics", type=Path, metavar="FILE", help=text)
    review = parser.add_mutually_exclusive_group()
    text = "write the page for review to this file; default: OUTPUT.review.html, if there are several scans"
    review.add_argument("--review", type=Path, default=True, metavar="FILE", help=text)
    review.add_argument("--skip-review", dest="review", action="store_false", help="write no page for review")
    # Likewise for --resume and --set.
    existing.add_argument("--re", dest="resume", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--s", dest="set", action="append", type=_assignment, help=argparse.SUPPRESS)
    text = "segment only this box of the file's voxel indices, in which I1, J1 and K1 are not included"
    text += "; for SAM 2, a box around the object"
    parser.add_argument("--roi", nargs=6, type=int, metavar=("I0", "I1", "J0", "J1", "K0", "K1"), help=text)
    text = "click the voxel I J K as LABEL or as background, if the model takes clicks; repeat it for more"
    parser.add_argument("--click", nargs=4, action="append", default=[], metavar=("LABEL", "I", "J", "K"), help=text)
    text = "give each label the value that the model's 'labels' setting declares (default)"
    parser.add_argument("--declared-values", action="store_true", default=True, help=text)
    text = "number the labels 1, 2, 3 and so on, in the model's order"
    parser.add_argument("--no-declared-values", "--contiguous", dest="declared_values", action="store_false", help=text)


def _add_train_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("studies", type=Path, help=_STUDIES)
    text = "a CSV file with each case's patient, fold or side, or nnU-Net's splits_final.json"
    parser.add_argument("--split", type=Path, metavar="FILE", help=text)
    # Scripts may abbreviate --set like this, which --split would make ambiguous.
    parser.add_argument("--s", dest="set", action="append", type=_assignment, help=argparse.SUPPRESS)
    text = "cross-validate in N folds of the patients, and publish nothing; max_minutes is for each fold"
    parser.add_argument("--folds", type=int, metavar="N", help=text)
    parser.add_argument("--ensemble", action="store_true", help="with --folds, publish the folds as one ensemble")


def _add_evaluate_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("studies", type=Path, help=f"{_STUDIES}; with --masks, also a folder of reference masks")
    other = parser.add_mutually_exclusive_group()
    text = "score the masks in this folder, and run no model; --model is then optional, and names their values"
    other.add_argument("--masks", type=Path, action=_InPlaceOfModel, metavar="FOLDER", help=text)
    other.add_argument("--against", type=Path, metavar="WEIGHTS", help="compare with these weights, case by case")
    parser.add_argument("--json", action="store_true", help="print JSON, with the scores of every case")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each case and label into this file")
    text = "the distance at which surface Dice counts two surfaces as one; default: the model's largest spacing"
    parser.add_argument("--tolerance", type=float, metavar="MM", help=text)
    # Scripts may abbreviate --model and --app like this, which --masks and --against would make ambiguous.
    parser.add_argument("--m", dest="model", action=_InPlaceOfModel, help=argparse.SUPPRESS)
    parser.add_argument("--a", dest="app", type=Path, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


class _InPlaceOfModel(argparse.Action):
    """This stores an option's value, and lets the command do without --model."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        for action in parser._actions:
            action.required &= action.dest != "model"


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key, value


def _version() -> str:
    try:
        return metadata.version("radiology-lowmem")
    except metadata.PackageNotFoundError:
        return "(not installed)"
