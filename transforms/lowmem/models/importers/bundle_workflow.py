"""Find the network, transforms, inferer and weights that a bundle's evaluator uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import STATE_KEYS
from lowmem.models.importers.bundle_components import Component, require_no_side_effects
from lowmem.models.importers.bundle_config import Config, Unread, inside
from lowmem.models.importers.bundle_expressions import is_component

_STATEMENTS = ("initialize", "run", "evaluating", "inference")  # Older bundles use the last two in place of `run`.
_USUAL_WEIGHTS = "models/model.pt"
# These handlers only watch.
_OBSERVERS = ("StatsHandler", "TensorBoardStatsHandler", "MLFlowHandler", "LogfileHandler", "MetricsSaver")
_WITHOUT_EFFECT = (
    *("device", "amp", "amp_kwargs", "non_blocking", "to_kwargs", "compile", "compile_kwargs", "epoch_length"),
    *("key_val_metric", "additional_metrics", "metric_cmp_fn"),
)


@dataclass(frozen=True)
class Workflow:
    """A workflow holds the pieces of a config on which the mask depends, as data."""

    network: Any
    preprocessing: Any
    inferer: Any
    postprocessing: Any
    weights: Path

    @classmethod
    def of(cls, config: Config) -> "Workflow":
        """Follow the evaluator. A config without one is read by its names, as MONAI Label reads it."""
        statements = [config.get(name) for name in _STATEMENTS]
        require_no_side_effects(statements)
        loaders = [each for each in _flat(statements) if is_component(each) and "load_path" in each]
        for each in filter(is_component, _flat(statements)):
            if each not in loaders and each != config.get("evaluator"):
                raise LowmemError(f"it runs {Component(each, 'statement').name} beside its evaluator, or in its place")
        if config.get("evaluator") is None:
            return cls(
                config.get("network", "network_def"),
                config.get("preprocessing", "pre_transforms"),
                config.get("inferer"),
                config.get("postprocessing", "post_transforms"),
                _weights(config, loaders),
            )
        evaluator = Component(config.get("evaluator"), "evaluator")
        if evaluator.name != "SupervisedEvaluator":
            raise LowmemError(f"its evaluator is {evaluator.name}, and not MONAI's SupervisedEvaluator")
        network, data, inferer, postprocessing, handlers = (
            evaluator.left.pop(name, None)
            for name in ("network", "val_data_loader", "inferer", "postprocessing", "val_handlers")
        )
        evaluator.choice("mode", "eval")
        evaluator.choice("decollate", True)
        evaluator.ignore(*_WITHOUT_EFFECT)
        evaluator.finish()
        weights = _weights(config, [*loaders, *_flat(handlers)])
        return cls(
            network,
            _argument(_argument(data, "data loader", "dataset"), "dataset", "transform"),
            inferer,
            postprocessing,
            weights,
        )


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _flat(each)
    elif value is not None:
        yield value


def _argument(value: Any, role: str, name: str) -> Any:
    component = Component(value, role)
    if "." in component.name:
        raise LowmemError(f"its {role} is {component.name}, which is not MONAI's")
    return component.left.get(name)


def _weights(config: Config, handlers: list[Any]) -> Path:
    """Return the file that is loaded last. A handler that might change the network or the mask is refused."""
    path = _USUAL_WEIGHTS
    for handler in (Component(each, "handler") for each in handlers):
        if handler.name == "CheckpointLoader":
            # Some bundles disable it with code where its file is missing. Here that file is needed in any case.
            if isinstance(handler.left.get("_disabled_"), Unread) or not handler.is_disabled():
                path, keys = str(handler.take("load_path")), handler.left.get("load_dict")
                if isinstance(keys, dict) and len(keys) == 1 and (key := next(iter(keys))) not in STATE_KEYS:
                    raise LowmemError(f"it loads the entry {key!r} of its weights, and not {' or '.join(STATE_KEYS)}")
        elif handler.name not in _OBSERVERS and not handler.is_disabled():
            raise LowmemError(f"it has the handler {handler.name}, which is not supported")
    try:
        return inside(config.root, path)
    except ValueError as error:
        raise LowmemError(f"its weights file {path} {error}") from error
