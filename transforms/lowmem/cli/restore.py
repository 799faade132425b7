"""`lowmem restore`."""

import argparse
from pathlib import Path

from lowmem.cli.options import add_model_options, make_command, model_from
from lowmem.training.rollback import is_served, kept_weights, restore


def configure(parser: argparse.ArgumentParser) -> None:
    make_command(parser, run)
    add_model_options(parser, with_weights=False)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("weights", nargs="?", type=Path, help="default: those that were served before the present ones")
    which.add_argument("--list", action="store_true", help="show the weights that are kept, the latest first")


def run(args: argparse.Namespace) -> int:
    model = model_from(args).without_chosen_weights()
    if not args.list:
        print(f"Model {model.name!r} is now served with the weights of {restore(model, args.weights)}")
        return 0
    paths = [*kept_weights(model), *[model.unpublished_path] * model.unpublished_path.is_file()]
    for path in paths:
        print(f"{path}{'  (served)' * is_served(model, path)}")
    if not paths:
        print(f"Model {model.name!r} has no earlier weights.")
    return 0
