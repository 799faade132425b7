"""Turn the options that all commands share into a model or into settings, without importing torch before need."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import lowmem
from lowmem.settings.layers import Layer, parse_layer, resolve
from lowmem.settings.schema import Settings

if TYPE_CHECKING:
    from lowmem.models.model import Model


def parse_set_options(args: argparse.Namespace) -> Layer:
    return parse_layer(dict(args.set), "--set", Path.cwd())


def model_from(args: argparse.Namespace) -> "Model":
    return lowmem.load_model(args.model, dict(args.set), args.app, weights=args.chosen_weights)


def settings_from(args: argparse.Namespace) -> Settings:
    """Return the settings of a command whose --model is optional."""
    if not args.model:
        return resolve(parse_set_options(args))
    return model.training_settings() if (model := model_from(args)).is_trainable else model.run_settings()
