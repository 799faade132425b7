"""Say in words what a file of weights records: in a line for a list of versions, or as a model card."""

import sys
from pathlib import Path

import yaml

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import EXPORTED, Checkpoint, meta_checkpoint
from lowmem.models.training_ranges import Bounds
from lowmem.models.training_summary import Source
from lowmem.settings.layers import resolve
from lowmem.settings.schema import INPUT_MODE, TRAINED, Settings
from lowmem.utils.text import list_text

_NOT_RECORDED = "not recorded"
_NO_MEDICAL_DEVICE = "This model is for research. It is not a medical device. Check every mask."
_SHOWN_BY_THEMSELVES = ("labels", "description", "modality", "channel_names")


def in_one_line(weights: Checkpoint) -> str:
    summary, labels = weights.summary, weights.trained.get("labels")
    if not weights.trained:
        return "written by another program, with no record of their labels or score"
    facts = [str(summary.score or "no score"), *_training(weights), f"labels: {list_text(labels or ())}"]
    return "; ".join(facts)


def in_one_line_or_error(path: Path) -> str:
    try:
        return in_one_line(meta_checkpoint(path))
    except (LowmemError, OSError) as error:
        return str(error)


def model_card(weights: Checkpoint) -> dict[str, str]:
    """Return the texts of the card by their titles. The description and the labels are shown with any model."""
    summary, settings = weights.summary, resolve(weights.run_defaults, weights.trained)
    sources = _NOT_RECORDED if summary.sources is None else " ".join(map(_source_text, summary.sources))
    by_label = summary.score.by_label if summary.score else {}
    card = {
        "Intended use": _NO_MEDICAL_DEVICE,
        "Channels": ", ".join(settings.channel_names) or str(settings.channels),
        "Training scans": _training_scans(weights),
        "Training": "; ".join(_training(weights)) or _NOT_RECORDED,
        "Based on": sources or "no other model",
        "Score": f"{summary.score}, as measured in training" if summary.score else _NOT_RECORDED,
        "Dice by label": ", ".join(f"{label} {dice:.3f}" for label, dice in by_label.items()),
        "Settings": _changed_settings(settings),
        "Exported by": f"radiology_lowmem {weights.exported_by}",
    }
    return {title: text for title, text in card.items() if text}


def _training(weights: Checkpoint) -> list[str]:
    summary = weights.summary
    facts = {
        f"trained on {summary.date}": summary.date,
        f"{summary.steps or 0:,} steps": summary.steps,
        f"an ensemble of {weights.network_count} networks": weights.members,
    }
    return [text for text, is_known in facts.items() if is_known]


def _training_scans(weights: Checkpoint) -> str:
    facts = [f"{weights.summary.scans:,}"] if weights.summary.scans else []
    if ranges := weights.training_ranges:
        facts += [" and ".join(ranges.modalities)] if ranges.modalities else []
        facts.append(f"spacing {' x '.join(map(_span, ranges.spacing))} mm")
        facts.append(f"intensities {', '.join(_span((each.low[0], each.high[1])) for each in ranges.channels)}")
    return "; ".join(facts) or _NOT_RECORDED


def _span(bounds: Bounds) -> str:
    return " to ".join(dict.fromkeys(f"{value:.4g}" for value in bounds))


def _source_text(source: Source) -> str:
    return f"{source.name} (licence: {source.licence or 'not known, so ask its authors'}). {source.credit}".strip()


def _changed_settings(settings: Settings) -> str:
    """Return a line for each, as a model file would state it."""
    default = Settings()
    changed = [name for name in (*INPUT_MODE, *EXPORTED) if getattr(settings, name) != getattr(default, name)]
    names = [name for name in (*TRAINED, *changed) if name not in _SHOWN_BY_THEMSELVES]
    values = settings.model_dump(mode="json", include=set(names))
    return "\n".join(_yaml_line(name, values[name]) for name in names)


def _yaml_line(name: str, value: object) -> str:
    text = yaml.safe_dump(
        {name: value}, default_flow_style=True, width=sys.maxsize, sort_keys=False, allow_unicode=True
    )
    return text.strip().removeprefix("{").removesuffix("}")
