"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.loading import load_model
from lowmem.models.model import Model
from lowmem.volumes.files import list_volumes

STUDIES_HELP = "scans with labels/final/ beside them, or images/ and labels/, or imagesTr/ and labelsTr/"


def add_command(commands: Any, name: str, summary: str, run: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help="a setting")
    return parser


def add_model_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--model", required=required, metavar="NAME_OR_FILE", help="a model's name or YAML file")
    parser.add_argument(
        "--app",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="the folder with model/ (weights) and models/ (model files); default: the current one",
    )


def model_from(args: argparse.Namespace) -> Model:
    return load_model(args.model, dict(args.set), args.app)


def scans_in(paths: list[Path]) -> list[Path]:
    """Files as they are, and for a folder the volumes in it."""
    scans = []
    for path in paths:
        found = list_volumes(path) if path.is_dir() else [path]
        if not found:
            raise LowmemError(f"{path} holds no NIfTI or NRRD files.")
        scans += found
    return list(dict.fromkeys(scans))


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key, value
