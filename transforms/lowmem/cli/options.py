"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import lowmem
from lowmem.models.settings import Settings, parse_layer, resolve

if TYPE_CHECKING:
    from lowmem.models.model import Model

STUDIES_HELP = "scans with labels/final/ beside them, or images/ and labels/, or imagesTr/ and labelsTr/"


def make_command(parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], int]) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help="a setting")


def add_model_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--model", required=required, metavar="NAME_OR_FILE", help="a model's name or YAML file")
    parser.add_argument(
        "--app",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="the folder with model/ (weights) and models/ (model files); default: the current one",
    )


def model_from(args: argparse.Namespace) -> "Model":
    return lowmem.load_model(args.model, dict(args.set), args.app)


def settings_from(args: argparse.Namespace) -> Settings:
    """For commands whose --model is optional."""
    if args.model:
        return model_from(args).training_settings()
    return resolve(parse_layer(dict(args.set), "--set", Path.cwd()))


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key, value
