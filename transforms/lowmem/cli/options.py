"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import lowmem
from lowmem.errors import LowmemError
from lowmem.settings.layers import parse_layer, resolve
from lowmem.settings.schema import Settings

if TYPE_CHECKING:
    from lowmem.models.model import Model
    from lowmem.models.pipeline import Pipeline

STUDIES_HELP = "a studies folder, or a data set in nnU-Net's, the Decathlon's or another layout of docs/datasets.md"


def make_command(parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], int]) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--set", action="append", default=[], type=_assignment, metavar="KEY=VALUE", help="a setting")


def add_model_options(parser: argparse.ArgumentParser, required: bool = True, with_weights: bool = True) -> None:
    """A command that needs no model uses no weights."""
    about = "a model's name, its YAML file, or a .pt file that Train wrote"
    parser.add_argument("--model", required=required, metavar="NAME_OR_FILE", help=about)
    parser.set_defaults(chosen_weights=None)
    if required and with_weights:
        about = "weights to use, or for train to start from, in place of the published ones"
        parser.add_argument("--weights", dest="chosen_weights", type=Path, metavar="FILE", help=about)
    parser.add_argument(
        "--app",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="the folder with model/ (weights) and models/ (model files); default: the current one",
    )


def model_from(args: argparse.Namespace) -> "Model":
    return lowmem.load_model(args.model, dict(args.set), args.app, weights=args.chosen_weights)


def pipeline_from(args: argparse.Namespace) -> "Pipeline":
    if args.chosen_weights:
        raise LowmemError(f"--weights is for one model, and {args.model} is a pipeline. Each stage has its own.")
    return lowmem.load_pipeline(args.model, dict(args.set), args.app)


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
