"""Decide a model's settings and its weights. In each list below, a later source wins over an earlier one.

- Settings: the defaults, `inherited`, `stated`, `requested`.
- Weights: the pretrained ones, the setting `weights`, the published ones, `chosen_weights`.

The settings that the weights store come last for Run, but for Train they come before `stated`.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, meta_checkpoint, read_checkpoint
from lowmem.models.checksums import require_sha256
from lowmem.models.download import download
from lowmem.models.served import Served, ensemble_of
from lowmem.models.structures import check_structures
from lowmem.models.trust import trusted
from lowmem.networks.build import meta_network
from lowmem.settings.layers import (
    Layer,
    as_text,
    merge,
    parse_layer,
    resolve,
    setting_name,
    with_stated_channel_names,
    without_auto,
)
from lowmem.settings.schema import AUTO, AUTOMATIC, INPUT_MODE, NOT_BY_REQUEST, RECIPE, TRAINED, Settings

# Even weights that store no settings were trained with one value of these, so a request cannot change them for Run.
_PREPROCESSING = ("spacing", "intensity")
_TRAINING_PADDING = {"padding": "edge"}  # Train pads like this, so its weights are run like this too.
# Train makes one network that has seen no mirrored patches but those of its own setting `mirror`.
_ONE_NETWORK = {"ensemble": (), "mirroring": False, "mirror_axes": (), "structures": ()}


class NoLabelsError(LowmemError):
    """Neither the settings nor the weights name the model's labels."""


@dataclass(frozen=True)
class Model:
    """A model is made by `load_model`. It looks up its weights at each use, so new ones need no restart."""

    name: str
    weights_dir: Path
    inherited: Layer  # from a built-in model or a weights file, or else `auto` for all that Train can choose
    stated: Layer  # by the user's model file, and over that by flags
    is_builtin: bool
    requested: Layer  # by a client, for one Run or Train
    file_name: str = ""  # the stem of its weights and its folder, where the stock app does not use the model's name
    chosen_weights: Path | None = None  # named by --weights, or named in place of the model
    is_new_name: bool = False  # whether no file describes it

    is_trainable: ClassVar[bool] = True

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
        """Return the folder with backups of the weights that have been replaced."""
        return self.run_dir / "earlier"

    @property
    def unpublished_path(self) -> Path:
        return self.run_dir / "unpublished.pt"

    @property
    def runs_dir(self) -> Path:
        """Return the folder in which each training run has a folder for its report and curves."""
        return self.run_dir / "runs"

    @property
    def configured(self) -> Settings:
        """Return the settings without regard to those that the weights store."""
        return resolve(self.inherited, self.stated, self.requested)

    @property
    def automatic(self) -> tuple[str, ...]:
        """Name the settings that are `auto`."""
        layer = merge(self.inherited, self.stated, self.requested)
        return tuple(name for name in AUTOMATIC if layer.get(name) == AUTO)

    def to_choose(self) -> tuple[str, ...]:
        """Name the `auto` settings that the next Train chooses. A Train that fine-tunes keeps those of its weights."""
        fine_tunes = self.configured.pretrained and self.weights_path() is not None
        return tuple(name for name in self.automatic if name == "workers" or not fine_tunes)

    def with_request(self, request: Mapping[str, Any]) -> "Model":
        """Return this model with a client's settings on top."""
        for key in request:
            if setting_name(key.partition(".")[0]) in NOT_BY_REQUEST:
                raise LowmemError(f"A request cannot set {key!r}. Set it in the model file or with --conf.")
        return replace(self, requested=parse_layer(request, "Request", self.weights_dir))

    def with_weights(self, file: str | Path) -> "Model":
        """Return this model with `file` as the weights that Run uses and Train starts from, whatever is published."""
        path = Path(file).expanduser().absolute()
        if not path.is_file():
            raise LowmemError(f"There is no weights file {path}.")
        is_published = self.published_path.is_file() and path.samefile(self.published_path)
        model = replace(self, chosen_weights=None if is_published else path)
        # Otherwise Train would silently ignore the settings that they store.
        trusted(meta_checkpoint(path), self.configured.network)
        return model

    def without_chosen_weights(self) -> "Model":
        """Return this model as a server has it, with the weights that Train must match and back up to replace them."""
        return replace(self, chosen_weights=None)

    def weights_path(self) -> Path | None:
        """Return the chosen weights, or else the published ones, or else the first ones. There may be none."""
        if self.chosen_weights:
            return self.chosen_weights
        return self.published_path if self.published_path.is_file() else self.first_weights_path()

    def first_weights_path(self) -> Path | None:
        """Return the weights that serve until Train publishes: the setting `weights`, or else the pretrained ones."""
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
        """Return what the user states, and for the rest what the served weights were trained with.

        The settings that are yet `to_choose` hold placeholders.
        """
        automatic, weights = self.automatic, self._meta_weights()
        # The stored batch size and learning rate count only where they are `auto`.
        stored = _without(weights.trained if weights else {}, set(RECIPE) - set(automatic))
        # An `auto` setting takes its stored value, whatever a source before the `auto` has stated.
        kept = [name for name in automatic if name in stored]
        stated, requested = _without(self.stated, kept), _without(self.requested, kept)
        settings = resolve(
            self.inherited | self._to_start_from(stored, weights), stated, requested, _TRAINING_PADDING, _ONE_NETWORK
        )
        if settings.click_shape == "scan_ball":  # Train's clicks lie in a rotated patch, not in the scan.
            settings = settings.model_copy(update={"click_shape": "ball"})
        if not settings.labels:
            raise NoLabelsError(f"Model {self.name!r} has no labels. Add a setting such as 'labels: [liver, spleen]'.")
        return settings

    def run_settings(self) -> Settings:
        """Return the settings that Run would use now. This is cheap to repeat, and downloads nothing."""
        return self._run_settings(self._meta_weights())

    def served_networks(self) -> int:
        """Count the networks of the served ensemble, which Train holds all at once to score them."""
        return 1 + len(self.without_chosen_weights().run_settings().ensemble)

    def served_path(self) -> Path:
        """Return the path of the weights that Run uses, after downloading them if need be."""
        self.fetch_pretrained()
        if path := self.weights_path():
            return path
        raise LowmemError(
            f"Model {self.name!r} has no weights yet. Train it first, or put weights at {self.published_path}."
        )

    def served(self) -> Served:
        return self.served_with(read_checkpoint(self.served_path()))

    def served_with(self, checkpoint: Checkpoint) -> Served:
        """Pair `checkpoint` with the settings to run it with. It is refused if its spacing is unknown."""
        checkpoint = self.described(checkpoint)
        has_spacing = self.is_builtin or "spacing" in without_auto(self.stated) or self.configured.resize
        if not (checkpoint.trained or has_spacing):
            raise LowmemError(
                f"{checkpoint.path} does not say at what spacing it was trained, and a guess would give a wrong mask. "
                f"State 'spacing' in the model file, or use --conf {self.name}.spacing MM or --set spacing=MM. "
                "The stock segmentation model uses 1.5."
            )
        settings = self._run_settings(trusted(checkpoint, self.configured.network))
        if missing := [path for path in settings.ensemble if not path.is_file()]:
            raise LowmemError(f"Model {self.name!r}: 'ensemble' names {missing[0]}, which is not a file.")
        self._check_structures(settings, checkpoint)
        return Served(settings, checkpoint, self._overruled(checkpoint, settings))

    @property
    def serves_foreign_weights(self) -> bool:
        """Return whether an importer says what the served weights mean. `ImportedModel` overrides the next methods."""
        return False

    def described(self, checkpoint: Checkpoint) -> Checkpoint:
        """Give weights that store no settings those that an importer has found."""
        return checkpoint

    def origin(self) -> str:
        """Return what tells the foreign model, from which Train's weights are fine-tuned, from any other."""
        return ""

    def for_training(self) -> "Model":
        """Return the one network that Train starts from."""
        return self

    def _to_start_from(self, stored: Layer, weights: Checkpoint | None) -> Layer:
        """Return what Train takes over from the served weights, which have `stored` these settings."""
        return stored

    def _check_structures(self, settings: Settings, checkpoint: Checkpoint) -> None:
        check_structures(settings.structures, settings.labels, self.name)

    def _overruled(self, checkpoint: Checkpoint, settings: Settings) -> list[str]:
        """Return a warning wherever Run's `settings` or weights are not those that the user may expect."""
        path, for_train = checkpoint.path, self.training_settings()
        own, names = merge(self.stated, self.requested), list(checkpoint.trained or (*_PREPROCESSING, "clicks"))
        if checkpoint.is_foreign:  # Stated labels choose among theirs, and what Train changes by itself is no news.
            names = [name for name in own if name != "labels"]
        names = [name for name in names if name in own or name not in ("mirror_axes", "click_shape")]
        notes = [
            f"{path.name} was trained with {name} {as_text(getattr(settings, name))}, which Run keeps to; "
            f"{as_text(getattr(for_train, name))} applies to training only."
            for name in names
            # They are compared as text, since the order of the labels counts.
            if name in (*TRAINED, *INPUT_MODE) and as_text(getattr(settings, name)) != as_text(getattr(for_train, name))
        ]
        if self.is_builtin and path == self.pretrained_path and not checkpoint.trained:
            stock = resolve(self.inherited)
            notes += [
                f"The stock weights were trained with {name} {as_text(getattr(stock, name))}, but {path.name} runs "
                f"with the stated {as_text(getattr(settings, name))}. Check the mask."
                for name in _PREPROCESSING
                if getattr(settings, name) != getattr(stock, name)
            ]
        exported = (
            _without(checkpoint.run_defaults, ("description", "modality", *own)) if checkpoint.exported_by else {}
        )
        if unused := [name for name, value in exported.items() if getattr(settings, name) != value]:
            notes.append(
                f"{path.name} runs with the {', '.join(unused)} of model {self.name!r}, and was exported with others. "
                "To get the masks of its sender, give the file as the model."
            )
        if own.get("mirroring") and not settings.mirror_axes:
            notes.append(f"{path.name} does not name any 'mirror_axes', so 'mirroring' is left out.")
        if own.get("folds") and not checkpoint.is_foreign:
            kind = "an ensemble that is always run whole" if checkpoint.members else "a single network"
            notes.append(f"{path.name} is {kind}, so 'folds' has no effect.")
        if settings.weights and settings.weights != path and not self.chosen_weights:
            notes.append(
                f"The published weights {path} are used, not {settings.weights}. "
                f"To use those on the command line, give --weights {settings.weights}."
            )
        return notes

    def _pretrained_applies(self) -> bool:
        """Return False if the user has changed the labels that a built-in model's pretrained weights have learnt."""
        if not self.is_builtin or self.inherited.get("clicks") == "object":  # The latter weights know no labels.
            return True
        return list(self.configured.labels) == list(self.inherited["labels"])

    def _meta_weights(self) -> Checkpoint | None:
        """Return the served weights without their values. A fault in them is reported later, when they are used."""
        path = self.weights_path()
        with suppress(LowmemError, OSError):
            return trusted(self.described(meta_checkpoint(path)), self.configured.network) if path else None
        return None

    def _run_settings(self, weights: Checkpoint | None) -> Settings:
        stored, requested = weights.trained if weights else {}, _without(self.requested, _PREPROCESSING)
        layer = merge(*map(without_auto, (self.inherited, self.stated, requested)))
        layer |= with_stated_channel_names(stored, self.stated)
        if weights and weights.is_foreign and "pet_units" in self.stated:  # An importer can only guess those.
            layer["pet_units"] = self.stated["pet_units"]
        # The labels' names and order belong to the weights, but the user may change the values that they have in files.
        if "labels" in self.stated and list(self.stated["labels"]) == list(layer["labels"]):
            layer["labels"] = self.stated["labels"]
        # A built-in model's modality holds only for its own labels.
        if "modality" not in self.stated and not self._pretrained_applies():
            layer.pop("modality", None)
        # Weights that store no settings show by their shapes whether `clicks` was added after they were trained.
        if weights and not stored and self.stated.get("clicks") == "labels":
            with suppress(LowmemError):
                if not weights.mismatched_tensors(meta_network(resolve(layer | {"clicks": "none"}))):
                    layer["clicks"] = "none"
        if weights and stored and not weights.is_foreign:  # An exported file may hold weights that Train never saw.
            layer["padding"] = (_TRAINING_PADDING | weights.run_defaults)["padding"]
        settings = resolve(layer)
        return settings.model_copy(update={"ensemble": ensemble_of(weights, settings.ensemble)})


def _without(layer: Layer, names: Collection[str]) -> Layer:
    return {name: value for name, value in layer.items() if name not in names}
