"""A model: its settings from every source, and which weights it is served with."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowmem.cache.entry import Entry
from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, meta_checkpoint, read_checkpoint
from lowmem.models.checksums import require_sha256
from lowmem.models.download import download
from lowmem.models.training_ranges import TrainingRanges
from lowmem.networks.arguments import unquoted
from lowmem.networks.build import is_plain_monai, meta_network
from lowmem.settings.layers import Layer, as_text, definite, merge, parse_layer, resolve, setting_name
from lowmem.settings.schema import AUTO, AUTOMATIC, INPUT_MODE, NOT_BY_REQUEST, RECIPE, TRAINED, Settings

# Even weights without a record were trained with one value of these, which is not a request's to change.
_MEANING = ("spacing", "intensity")
_TRAINS_PADDING = {"padding": "edge"}  # which is how weights that Train has made are run, too


class NoLabelsError(LowmemError):
    """Nothing says what the model is to find."""


@dataclass(frozen=True)
class Served:
    """Weights, with the settings to run them with and what the user should be told of them."""

    settings: Settings
    checkpoint: Checkpoint
    notes: list[str]

    def notes_on(self, scan: Entry) -> list[str]:
        """Where `scan` is unlike what the weights were trained on."""
        return (self.checkpoint.training_ranges or TrainingRanges.guessed(self.settings)).notes_on(scan, self.settings)


@dataclass(frozen=True)
class Model:
    """Made by `load_model`. Weights are looked up at each use, so new ones need no restart."""

    name: str
    weights_dir: Path
    inherited: Layer  # from a built-in model, or else what is left to Train
    stated: Layer  # by the user's model file and flags
    is_builtin: bool
    requested: Layer
    file_name: str = ""  # of its weights and its folder, where the stock app does not use the model's name
    chosen_weights: Path | None = None  # by --weights, or as the model itself
    is_new_name: bool = False  # whether no file describes it

    @property
    def stem(self) -> str:
        return self.file_name or self.name

    @property
    def published_path(self) -> Path:
        return self.weights_dir / f"{self.stem}.pt"

    @property
    def pretrained_path(self) -> Path:
        return self.weights_dir / f"pretrained_{self.stem}.pt"

    @property
    def run_dir(self) -> Path:
        return self.weights_dir / self.stem

    @property
    def earlier_dir(self) -> Path:
        """Of copies of the weights that have been replaced."""
        return self.run_dir / "earlier"

    @property
    def unpublished_path(self) -> Path:
        return self.run_dir / "unpublished.pt"

    @property
    def runs_dir(self) -> Path:
        """With a folder for each run's report and curves."""
        return self.run_dir / "runs"

    @property
    def configured(self) -> Settings:
        """The settings without regard to any weights."""
        return resolve(self.inherited, self.stated, self.requested)

    @property
    def automatic(self) -> tuple[str, ...]:
        """The settings that are left to Train."""
        layer = merge(self.inherited, self.stated, self.requested)
        return tuple(name for name in AUTOMATIC if layer.get(name) == AUTO)

    def to_choose(self) -> tuple[str, ...]:
        """Those of them that the next Train chooses. One that goes on from weights keeps to their settings."""
        goes_on = self.configured.pretrained and self.weights_path() is not None
        return tuple(name for name in self.automatic if name == "workers" or not goes_on)

    def with_request(self, request: Mapping[str, Any]) -> "Model":
        """This model with a client's settings on top."""
        for key in request:
            if setting_name(key.partition(".")[0]) in NOT_BY_REQUEST:
                raise LowmemError(f"A request cannot set {key!r}. Set it in the model file or with --conf.")
        return replace(self, requested=parse_layer(request, "Request", self.weights_dir))

    def with_weights(self, file: str | Path) -> "Model":
        """This model with `file` as the weights that Run uses and Train starts from, whatever has been published."""
        path = Path(file).expanduser().absolute()
        if not path.is_file():
            raise LowmemError(f"There is no weights file {path}.")
        is_published = self.published_path.is_file() and path.samefile(self.published_path)
        model = replace(self, chosen_weights=None if is_published else path)
        model._trusted(meta_checkpoint(path))  # or Train would pass over the settings that they carry
        return model

    def without_chosen_weights(self) -> "Model":
        """As a server has it. Its weights are those that Train has to match, and keeps a copy of, to replace them."""
        return replace(self, chosen_weights=None)

    def weights_path(self) -> Path | None:
        """Chosen weights come first, then published ones, then the setting `weights`, then pretrained ones."""
        if self.chosen_weights:
            return self.chosen_weights
        return self.published_path if self.published_path.is_file() else self.first_weights_path()

    def first_weights_path(self) -> Path | None:
        """What is served until something is published."""
        if self.configured.weights:
            return self.configured.weights
        return self.pretrained_path if self._pretrained_applies() and self.pretrained_path.is_file() else None

    def fetch_pretrained(self) -> None:
        """Download the pretrained weights if they are wanted and there are no others, or check those at hand."""
        settings = self.configured
        wanted = settings.pretrained_file and settings.use_pretrained_model and self._pretrained_applies()
        if wanted and self.weights_path() is None:
            url = f"{settings.pretrained_path.rstrip('/')}/{settings.pretrained_file}"
            download(url, self.pretrained_path, settings.pretrained_sha256)
        elif settings.pretrained_sha256 and self.weights_path() == self.pretrained_path:
            require_sha256(self.pretrained_path, settings.pretrained_sha256)

    def training_settings(self) -> Settings:
        """What the user states, and for the rest what the served weights were trained with.

        The values of those that are yet `to_choose` only stand in.
        """
        automatic = self.automatic
        weights = self._blank_weights()
        carried = _without(weights.trained if weights else {}, set(RECIPE) - set(automatic))
        kept = [name for name in automatic if name in carried]
        settings = resolve(
            self.inherited | carried, _without(self.stated, kept), _without(self.requested, kept), _TRAINS_PADDING
        )
        if settings.click_shape == "scan_ball":  # Train's clicks lie in a turned patch, not in the scan
            settings = settings.model_copy(update={"click_shape": "ball"})
        if not settings.labels:
            raise NoLabelsError(f"Model {self.name!r} has no labels. Add a setting such as 'labels: [liver, spleen]'.")
        return settings

    def run_settings(self) -> Settings:
        """The settings that Run would use now. Cheap."""
        return self._run_settings(self._blank_weights())

    def served_path(self) -> Path:
        """Of the weights that Run uses. There is no Run without them."""
        self.fetch_pretrained()
        path = self.weights_path()
        if path is None:
            raise LowmemError(
                f"Model {self.name!r} has no weights yet. Train it first, or put weights at {self.published_path}."
            )
        return path

    def served(self) -> Served:
        return self.served_with(read_checkpoint(self.served_path()))

    def served_with(self, checkpoint: Checkpoint) -> Served:
        path = checkpoint.path
        has_spacing = self.is_builtin or "spacing" in definite(self.stated) or self.configured.resize
        if not (checkpoint.trained or has_spacing):
            raise LowmemError(
                f"{path} does not say at what spacing it was trained, and a guess would give a wrong mask. "
                f"State 'spacing' in the model file, or use --conf {self.name}.spacing MM or --set spacing=MM. "
                "The stock segmentation model uses 1.5."
            )
        settings, wished = self._run_settings(self._trusted(checkpoint)), self.training_settings()
        notes = [
            f"{path.name} was trained with {name} {as_text(getattr(settings, name))}, which Run keeps to; "
            f"{as_text(getattr(wished, name))} applies to training only."
            for name in checkpoint.trained or (*_MEANING, "clicks")
            # As text, since the order of the labels counts.
            if name in (*TRAINED, *INPUT_MODE) and as_text(getattr(settings, name)) != as_text(getattr(wished, name))
        ]
        if self.is_builtin and path == self.pretrained_path and not checkpoint.trained:
            stock = resolve(self.inherited)
            notes += [
                f"The stock weights were trained with {name} {as_text(getattr(stock, name))}, but {path.name} runs "
                f"with the stated {as_text(getattr(settings, name))}. Check the mask."
                for name in _MEANING
                if getattr(settings, name) != getattr(stock, name)
            ]
        if settings.weights and settings.weights != path and not self.chosen_weights:
            notes.append(
                f"The published weights {path} are used, not {settings.weights}. "
                f"To use those on the command line, give --weights {settings.weights}."
            )
        return Served(settings, checkpoint, notes)

    def _pretrained_applies(self) -> bool:
        """A built-in model's pretrained weights know its own labels and no others, unless they are told no label."""
        if not self.is_builtin or self.inherited.get("clicks") == "object":
            return True
        return list(self.configured.labels) == list(self.inherited["labels"])

    def _blank_weights(self) -> Checkpoint | None:
        """The served ones. What is wrong with them is reported when they are used."""
        path = self.weights_path()
        try:
            return self._trusted(meta_checkpoint(path)) if path else None
        except (LowmemError, OSError):
            return None

    def _run_settings(self, weights: Checkpoint | None) -> Settings:
        carried = weights.trained if weights else {}
        layer = merge(*map(definite, (self.inherited, self.stated, _without(self.requested, _MEANING)))) | carried
        # Names and their order belong to the weights; the values that they have in files do not.
        if "labels" in self.stated and list(self.stated["labels"]) == list(layer["labels"]):
            layer["labels"] = self.stated["labels"]
        # A built-in model's modality is that of its own labels.
        if "modality" not in self.stated and not self._pretrained_applies():
            layer.pop("modality", None)
        # Weights without a record show by their shapes that `clicks` was added after they were trained.
        if weights and not carried and self.stated.get("clicks") == "labels":
            plain = resolve(layer | {"clicks": "none"})
            with suppress(LowmemError):
                if not weights.misfits(meta_network(plain)):
                    return plain
        return resolve(layer, _TRAINS_PADDING if carried else {})

    def _trusted(self, weights: Checkpoint) -> Checkpoint:
        # Weights are passed around. Only the user's own model file or flags may name other code.
        network = weights.trained.get("network")
        stated = self.configured.network
        if network and isinstance(channels := network.get("in_channels"), int):  # which Train may have filled in
            stated = stated | {"in_channels": channels}
        if network and _unlike(network, stated) and not is_plain_monai(network):
            raise LowmemError(
                f"{weights.path} asks for the network {network}, which is not plain MONAI. "
                "If you trust it, state the same 'network' in the model file."
            )
        return weights


def _unlike(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two networks differ in more than the quotes around their arguments."""
    return first.keys() != second.keys() or any(unquoted(first[name]) != unquoted(second[name]) for name in first)


def _without(layer: Layer, names: Collection[str]) -> Layer:
    return {name: value for name, value in layer.items() if name not in names}
