"""Score a model on labelled scans: `lowmem evaluate`."""

import argparse
import json
from dataclasses import asdict

from lowmem.cli.options import model_from
from lowmem.data.cases import find_cases
from lowmem.errors import LowmemError
from lowmem.evaluation.evaluate import evaluate
from lowmem.evaluation.validation import Scores


def run(args: argparse.Namespace) -> int:
    scores = evaluate(model_from(args), find_cases(args.studies), tolerance_mm=args.tolerance)
    print(json.dumps(asdict(scores), indent=1) if args.json else _tables(scores))
    if scores.skipped:
        raise LowmemError(f"These cases are not in the scores: {', '.join(scores.skipped)}")
    return 0


def _tables(scores: Scores) -> str:
    """Format the scores of all cases, and then those of the held-out and the trained-on cases apart."""
    seen, unseen = scores.trained_on, scores.held_out
    if not (seen and unseen and seen.by_case):
        return _table(scores)
    if not unseen.by_case:
        return f"{_table(scores)}\n\nThe weights were trained on all of these cases, so none is held out."
    parts = [("Held out", unseen), ("Trained on, which flatters the score", seen)]
    apart = [f"{title}: {len(part.by_case)} case(s)\n{_table(part)}" for title, part in parts]
    return "\n\n".join([_table(scores), *apart])


def _table(scores: Scores) -> str:
    if scores.mean is None:
        return str(scores)
    rows = [
        (label, dice, sum(label in case for case in scores.by_case.values()), scores.surface_by_label.get(label))
        for label, dice in scores.by_label.items()
    ]
    rows.append(("mean", scores.mean, len(scores.by_case), scores.surface_mean))
    width = max(5, *(len(label) for label, *_ in rows))
    lines = [
        f"{label:<{width}}  {dice:.3f}  {cases:5d}  {'-' if surface is None else f'{surface:.3f}'}"
        for label, dice, cases, surface in rows
    ]
    return "\n".join([f"{'label':<{width}}   Dice  cases  surface Dice at {scores.tolerance_mm:g} mm", *lines])
