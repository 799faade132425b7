"""Refuse settings of the preprocessing that are each valid, but cannot work together."""

from lowmem.errors import LowmemError
from lowmem.settings.recipes import channel_recipes
from lowmem.settings.schema import ModelSettings


def check_preprocessing(settings: ModelSettings) -> None:
    is_stated = {
        "resampling=nnunet": settings.resampling == "nnunet",
        "'zoom'": any(settings.zoom),
        "'cascade_channels'": settings.cascade_channels > 0,
        "the intensity 'masked'": any("masked" in recipe.words for recipe in channel_recipes(settings.intensity, 1)),
        "'crop_above'": settings.crop_above is not None,
        "'clicks'": settings.clicks != "none",
        "'resize'": settings.resize,
    }
    for name in ("'zoom'", "'cascade_channels'", "the intensity 'masked'"):
        if is_stated[name] and settings.resampling != "nnunet":
            raise LowmemError(f"A model with {name} needs resampling=nnunet. Set that, or leave out {name}.")
    for name, others in {
        "resampling=nnunet": ("'clicks'", "'resize'", "'crop_above'"),
        "'crop_above'": ("'clicks'", "'resize'"),
        "'zoom'": ("'cascade_channels'",),
    }.items():
        if is_stated[name] and (other := next(filter(is_stated.get, others), None)):
            raise LowmemError(f"A model with {name} cannot also have {other}. Leave out one of the two.")
