"""Train a model on labelled scans: `lowmem train`."""

import argparse
import os

from lowmem.cli.options import model_from
from lowmem.data.cases import find_cases
from lowmem.data.dataset_labels import dataset_labels
from lowmem.models.model import NoLabelsError
from lowmem.training.trainer import train


def run(args: argparse.Namespace) -> int:
    try:
        model, cases = model_from(args), find_cases(args.studies)
    except NoLabelsError:  # The model file leaves its labels to the data set.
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
