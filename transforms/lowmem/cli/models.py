"""List the models that can run, or show one of them: `lowmem models`."""

import argparse
import json
import textwrap
from dataclasses import asdict

from lowmem.errors import LowmemError
from lowmem.models.catalogue import NOT_DOWNLOADED, Summary, stages, summaries, summary
from lowmem.models.sam import SamModel
from lowmem.models.sam_weights import read_network
from lowmem.utils.text import printable
from lowmem.utils.units import size_text

_COLUMNS = ("Model", "Modality", "Structures", "Licence", "Size", "Weights")
_LONGEST_LICENCE = 16


def run(args: argparse.Namespace) -> int:
    name, settings, app_dir = args.name or args.model, dict(args.set), args.app.absolute()
    if name is None:
        if args.download:
            raise LowmemError("--download needs a model, as in 'lowmem models totalsegmentator_fast --download'.")
        found = summaries(settings, app_dir)
        print(json.dumps(list(map(asdict, found)), indent=1, default=str) if args.json else _table(found))
        return 0
    if args.download:
        for model in stages(name, settings, app_dir):
            if isinstance(model, SamModel):
                read_network(model.served_path())
            else:
                model.served()
    one = summary(name, settings, app_dir)
    print(json.dumps(asdict(one), indent=1, default=str) if args.json else details(one))
    return 0


def _size(model: Summary) -> str:
    return ("about " if model.weights == NOT_DOWNLOADED else "") + size_text(model.bytes) if model.bytes else ""


def _row(model: Summary) -> tuple[str, ...]:
    # A bundle's licence may be a whole paragraph, which is shown with the model.
    licence = model.licence if len(model.licence) <= _LONGEST_LICENCE else "see the model"
    return model.name, model.modality, str(len(model.structures) or ""), licence, _size(model), model.weights


def _table(models: list[Summary]) -> str:
    rows = [_COLUMNS, *(_row(model) for model in models if not model.error)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join((cell or "-").ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    lines += ["", *(f"{model.name} cannot be loaded: {model.error}" for model in models if model.error)]
    lines.append(
        "'lowmem models NAME' shows a model's structures. It also takes the folder of an nnU-Net model or a bundle."
    )
    return printable("\n".join(map(str.rstrip, lines)))


def details(model: Summary) -> str:
    weights = ", ".join(filter(None, (model.weights, _size(model))))
    facts = {"Modality": model.modality, "Licence": model.licence, "Credit": model.credit, "Weights": weights}
    lines = [": ".join(filter(None, (model.name, model.description)))]
    lines += [f"{title}: {text}" for title, text in facts.items() if text]
    lines += [f"  {file}" for file in model.files]
    for title, text in model.card.items():
        lines.append(f"{title}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{title}: {text}")
    lines += [
        f"Structures: {len(model.structures)}",
        *(f"{value:5}  {name}" for name, value in model.structures.items()),
    ]
    return printable("\n".join(lines))
