"""Go back to a model's earlier weights: `lowmem restore`."""

import argparse

from lowmem.cli.options import model_from
from lowmem.training.rollback import is_served, kept_weights, serve_earlier_weights, serve_imported_weights


def run(args: argparse.Namespace) -> int:
    model = model_from(args).without_chosen_weights()
    if args.imported:
        serve_imported_weights(model)
        print(f"Model {model.name!r} is now served with its imported weights.")
        return 0
    if not args.list:
        print(f"Model {model.name!r} is now served with the weights of {serve_earlier_weights(model, args.weights)}")
        return 0
    paths = [path for path in (*kept_weights(model), model.unpublished_path) if path.is_file()]
    for path in paths:
        print(f"{path}  (served)" if is_served(model, path) else path)
    if not paths:
        print(f"Model {model.name!r} has no earlier weights.")
    return 0
