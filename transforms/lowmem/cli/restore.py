"""Go back to a model's earlier weights: `lowmem restore`."""

import argparse
import logging
from pathlib import Path

from lowmem.cli.options import model_from
from lowmem.models.card import in_one_line_or_error
from lowmem.models.model import Model
from lowmem.training.rollback import is_served, kept_weights, serve_earlier_weights, serve_imported_weights
from lowmem.utils.text import printable

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    model = model_from(args).without_chosen_weights()
    if args.imported:
        serve_imported_weights(model)
        print(f"Model {model.name!r} is now served with its imported weights.")
    elif args.list:
        _list_weights(model)
    else:
        print(f"Model {model.name!r} is now served with the weights of {serve_earlier_weights(model, args.weights)}")
    return 0


def _list_weights(model: Model) -> None:
    """Scripts take each printed line for a path, so what the weights record goes to the log."""
    paths = [path for path in (*kept_weights(model), model.unpublished_path) if path.is_file()]
    if model.published_path.is_file():
        logger.info("In service: %s\n    %s", model.published_path, _described(model.published_path))
    for path in paths:
        print(f"{path}  (served)" if is_served(model, path) else path, flush=True)
        logger.info("    %s", _described(path))
    if not paths:
        print(f"Model {model.name!r} has no earlier weights.")


def _described(path: Path) -> str:
    return printable(in_one_line_or_error(path))
