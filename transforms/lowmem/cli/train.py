"""`lowmem train`."""

import argparse
import os
from pathlib import Path

from lowmem.cli.options import STUDIES_HELP, add_model_options, make_command, model_from
from lowmem.data.cases import find_cases
from lowmem.data.dataset_labels import dataset_labels
from lowmem.models.model import NoLabelsError
from lowmem.training.trainer import train


def configure(parser: argparse.ArgumentParser) -> None:
    make_command(parser, run)
    parser.add_argument("studies", type=Path, help=STUDIES_HELP)
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    try:
        model, cases = model_from(args), find_cases(args.studies)
    except NoLabelsError:  # a model file that leaves them to the data set
        if not (labels := dataset_labels(cases := find_cases(args.studies))):
            raise
        args.set.append(("labels", labels))
        model = model_from(args)
    result = train(model, cases)
    if os.environ.get("RANK", "0") != "0":
        return 0
    dice = "no held-out score" if result.dice is None else f"held-out Dice {result.dice:.3f}"
    print(f"{result.weights} ({result.steps} steps, {dice}, {'published' if result.published else 'not published'})")
    print(f"Report: {result.report}")
    if result.skipped:
        print(f"Skipped, for the reasons above: {', '.join(result.skipped)}")
    return 0
