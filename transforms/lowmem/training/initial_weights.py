"""Build the network that training starts from. It gets the served weights that fit, with labels matched by name."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, read_checkpoint
from lowmem.models.model import Model
from lowmem.networks.build import build_network, meta_network
from lowmem.settings.schema import TrainSettings
from lowmem.volumes.labels import class_named

logger = logging.getLogger(__name__)

_NEW_CLASS_BIAS_OFFSET = 2.0  # how far a new class's bias starts below the background's


def starting_weights_path(model: Model, settings: TrainSettings) -> Path | None:
    """Return the file to start from, if any. Pretrained weights with other labels cannot serve Run, but are a start."""
    if not settings.pretrained:
        return None
    return model.weights_path() or (model.pretrained_path if model.pretrained_path.is_file() else None)


def starting_network(model: Model, settings: TrainSettings) -> torch.nn.Module:
    """Return a seeded network on the CPU, with as much of the served or pretrained weights as fits it."""
    network = build_network(settings, settings.seed)
    if settings.pretrained:
        try:
            model.fetch_pretrained()
        except LowmemError as error:
            logger.warning("%s", error)
    if (path := starting_weights_path(model, settings)) is None:
        logger.info("Starting from new weights.")
        return network

    checkpoint, state = model.described(read_checkpoint(path)), network.state_dict()
    possible = _possible_labels(model, checkpoint, settings)
    if possible != [list(settings.labels)]:  # finding the class axes builds a second network
        axes = _growing_axes(settings, state, settings.outputs)
        for labels in possible:
            if moved := _reorder_classes(checkpoint, labels, settings, state, axes):
                checkpoint = replace(checkpoint, state={**checkpoint.state, **moved})
                break
    if settings.click_channels:
        checkpoint = _reorder_clicks(checkpoint, possible, settings, state)
    mismatched_tensors = set(checkpoint.mismatched_tensors(network))
    fitting = {name: tensor for name, tensor in checkpoint.state.items() if name not in mismatched_tensors}
    network.load_state_dict(fitting, strict=False)
    logger.info("Starting from %s: %d of the network's %d tensors.", path, len(fitting), len(state))
    return network


def _possible_labels(model: Model, checkpoint: Checkpoint, settings: TrainSettings) -> list[list[str]]:
    """Return the label lists that the weights may have. Foreign ones have the stated or the built-in model's labels."""
    if "labels" in checkpoint.trained:
        return [list(checkpoint.trained["labels"])]
    stated, builtin = list(settings.labels), list(model.inherited.get("labels", ()))
    return [builtin] if model.is_builtin and checkpoint.path == model.pretrained_path else [stated, builtin]


def _reorder_classes(
    checkpoint: Checkpoint,
    labels: Sequence[str],
    settings: TrainSettings,
    state: dict[str, torch.Tensor],
    axes: dict[str, list[int]],
) -> dict[str, torch.Tensor]:
    """Return the tensors that have class `axes`, reordered from `labels` to the labels of `settings`.

    Tensors that do not fit `labels` are left out. A new label starts as a weaker copy of the background, so that the
    masks start as they were. Under a sigmoid there is no background, and a new label starts as absent everywhere.
    """
    known, has_background = [class_named(name, labels) for name in settings.labels], settings.activation == "softmax"
    sources = [0, *known] if has_background else [max(number - 1, 0) for number in known]
    is_new = torch.tensor([False, *(number == 0 for number in known)])[-len(sources) :]
    moved = {}
    for name, dims in axes.items():
        shape = tuple(
            len(labels) + has_background if dim in dims else size for dim, size in enumerate(state[name].shape)
        )
        if name not in checkpoint.state or checkpoint.state[name].shape != shape:
            continue
        tensor = checkpoint.state[name]
        for dim in dims:
            tensor = tensor.index_select(dim, torch.tensor(sources))
        if not has_background:
            tensor.transpose(0, dims[0])[is_new] = 0
        if len(dims) == 2:  # a layer from classes to classes, in which the background must still count once
            tensor.transpose(0, dims[1])[is_new] = 0
        elif name.endswith("bias"):
            tensor[is_new] -= _NEW_CLASS_BIAS_OFFSET
        moved[name] = tensor
    if moved and list(labels) != list(settings.labels):
        kept = [name for name, source in zip(settings.labels, known, strict=True) if source]
        logger.info("The labels have changed. What the weights know is kept for: %s", ", ".join(kept) or "none")
    return moved


def _reorder_clicks(
    checkpoint: Checkpoint, possible: list[list[str]], settings: TrainSettings, state: dict[str, torch.Tensor]
) -> Checkpoint:
    """Reorder the first layers' click channels to today's labels. Clicks that were never learnt get zero weights."""
    moved, channels = {}, settings.channels
    for name, (dim, *_) in _growing_axes(settings, state, settings.inputs).items():
        old, new = checkpoint.state.get(name), torch.zeros_like(state[name]).movedim(dim, 0)
        if old is None or dim != 1 or old.ndim != new.ndim or old.movedim(dim, 0).shape[1:] != new.shape[1:]:
            continue
        old = old.movedim(dim, 0)
        labels = next((each for each in possible if len(old) == channels + len(each) + 1), None)
        if labels or len(old) == channels:
            new[:channels] = old[:channels]
            for place, label in enumerate(settings.labels if labels else (), start=channels):
                if source := class_named(label, labels or ()):
                    new[place] = old[channels + source - 1]
            new[-1] = old[-1] if labels else 0
            moved[name] = new.movedim(0, dim)
    return replace(checkpoint, state={**checkpoint.state, **moved})


def _growing_axes(settings: TrainSettings, state: dict[str, torch.Tensor], size: int) -> dict[str, list[int]]:
    """Return, by tensor, the axes of length `size` that grow by one when the network is built for one more label."""
    network = settings.network | ({"out_channels": settings.outputs + 1} if "out_channels" in settings.network else {})
    wider = settings.model_copy(update={"labels": {**settings.labels, "": 0}, "network": network})
    if wider.classes == settings.classes:  # a network that tells one object from the rest has no axis of labels
        return {}
    axes: dict[str, list[int]] = {}
    for name, tensor in meta_network(wider).state_dict().items():
        if name in state and state[name].ndim == tensor.ndim:
            for dim in range(tensor.ndim):
                if (state[name].shape[dim], tensor.shape[dim]) == (size, size + 1):
                    axes.setdefault(name, []).append(dim)
    return axes
