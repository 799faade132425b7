"""Serve a foreign model like one of our own, until Train has published weights that are fine-tuned from it."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lowmem.errors import LowmemError
from lowmem.models.checkpoint import Checkpoint, meta_checkpoint
from lowmem.models.foreign import ForeignModel, Part, Region
from lowmem.models.model import Model
from lowmem.models.provenance import require_same_training
from lowmem.models.served import Served
from lowmem.models.structures import check_structures, spelt_as
from lowmem.settings.layers import Layer, merge, with_default_input_mode
from lowmem.settings.schema import ResourceSettings, Settings
from lowmem.utils.text import list_text

# Foreign weights may have learnt from a thousand scans, so a few of the user's must move them only gently.
_FINE_TUNING_RATE = 0.0003
_DOWNLOADS = ("pretrained_path", "use_pretrained_model")
_WAYS_TO_RUN = ("backend", "largest_cc", "sw_batch_size", "preload")
_SHARED_WITH_STAGES = (*ResourceSettings.model_fields, *_DOWNLOADS, *_WAYS_TO_RUN)
# A coarse model keeps to the normal speed. It costs little, and a stray island would enlarge the region that it finds.
_SHARED_IN_A_CASCADE = ("speed", "overlap", "mirroring")


class UntrainedError(LowmemError):
    """The foreign weights know none of the model's labels."""


@dataclass(frozen=True, kw_only=True)
class ImportedModel(Model):
    """The foreign model's `defaults` are this one's `inherited` settings."""

    foreign: ForeignModel
    find_again: Callable[[], ForeignModel | None] | None = None  # It reads the foreign model's files anew.
    part: Part | None = None  # It stands for this one network, and not for the whole model.
    is_stage: bool = False  # It runs ahead of another model, and has none but its foreign weights.

    @property
    def serves_foreign_weights(self) -> bool:
        path = self._own_weights()
        with suppress(LowmemError, OSError):
            return not (path and meta_checkpoint(path).trained)
        return True

    @property
    def run_dir(self) -> Path:
        """A bundle may lie in the folder of its name, where Train's backups would be lost when it is replaced."""
        usual = super().run_dir
        return usual.with_name(f"{usual.name}_training") if (usual / "configs").is_dir() else usual

    def weights_path(self) -> Path | None:
        return self._own_weights() or self.first_weights_path()

    def first_weights_path(self) -> Path | None:
        with suppress(LowmemError):  # `fetch_pretrained` reports it.
            return self.configured.weights or next((part.files[0] for part in self.parts()), None)
        return None

    def _own_weights(self) -> Path | None:
        """Return the weights that the user has chosen, published or stated, if there are any."""
        if self.published_path.is_file() and not (self.chosen_weights or self.is_stage):
            return self.published_path
        return self.chosen_weights or self.configured.weights

    def parts(self) -> tuple[Part, ...]:
        """Return the foreign networks that the settings call for, or none if any has yet to be downloaded."""
        return (self.part,) if self.part else self.foreign.parts(self.settings_for_importer())

    def settings_for_importer(self) -> Settings:
        """Return the settings with the foreign labels, the `structures` among them, and any `weights` of the user."""
        settings, labels = self.configured, self.foreign.defaults["labels"]
        structures = spelt_as(settings.structures or self.stated.get("labels", ()), labels)
        update = {"labels": labels, "structures": structures, "weights": self.chosen_weights or settings.weights}
        return settings.model_copy(update=update)

    def check(self) -> None:
        """Refuse a mistyped structure, or a fold that is missing, before anything is downloaded."""
        if self.serves_foreign_weights and not self.part:
            check_structures(self.configured.structures, self._labels_on_offer(), self.name)
            self.parts()

    def fetch_pretrained(self) -> None:
        self.check()
        if self.serves_foreign_weights and not self.parts():
            self.foreign.fetch(self.settings_for_importer())
            self.check()

    def described(self, checkpoint: Checkpoint) -> Checkpoint:
        if (checkpoint.trained and not checkpoint.is_foreign) or not (parts := self.parts()):
            return checkpoint
        labels = {} if self.part else {"labels": self.foreign.defaults["labels"]}
        return replace(checkpoint, trained=with_default_input_mode(parts[0].trained) | labels, is_foreign=True)

    def origin(self) -> str:
        return next(iter(self._origins()), "") or self._published_origin()

    def for_training(self) -> "ImportedModel":
        """Return the one network that knows the labels to train, downloaded if need be."""
        self._check_origin()
        if self.part or not self.serves_foreign_weights:
            return self
        settings = self.settings_for_importer()
        if "labels" in self.stated:  # Labels that are all new can start from any network.
            known = spelt_as(self.stated["labels"], settings.labels) or settings.structures or [*settings.labels][:1]
            settings = settings.model_copy(update={"structures": tuple(known)})
        if not (parts := self.foreign.parts(settings)):
            self.foreign.fetch(settings)
            parts = self.foreign.parts(settings)
        if len(parts) > 1:
            groups = (list_text(spelt_as(settings.mask_labels, part.trained["labels"]), 2) for part in parts)
            raise LowmemError(
                f"Train needs a single network, and these labels belong to {len(parts)} of {self.name}'s: "
                f"{'; '.join(groups)}. Set 'structures' or 'labels' to those of one network, or start from a model "
                "that is a single network, such as totalsegmentator_fast."
            )
        if parts[0].previous_stage:
            raise LowmemError(
                f"Train needs a single network, and {self.name} is a cascade. Start from its 3d_lowres model, or from "
                "a 3d_fullres one."
            )
        if self.foreign.region(settings.model_copy(update={"structures": ()})):
            raise LowmemError(
                f"Train needs a single network, and {self.name} works only in the region that another one has found. "
                "Start from a model that sees the whole scan, such as totalsegmentator_fast."
            )
        if (own := self._own_weights()) and parts[0].files[0].is_file():
            require_same_training(own, parts[0].files[0])
        return replace(self, part=parts[0])

    def served(self) -> Served:
        """Foreign weights are only checked here, and are read when their turn comes."""
        if self.serves_foreign_weights:
            return self.served_with(meta_checkpoint(self.served_path()))
        if not self.chosen_weights:
            self._check_origin()
        return super().served()

    def served_with(self, checkpoint: Checkpoint) -> Served:
        served = super().served_with(checkpoint)
        if not served.checkpoint.is_foreign:
            return replace(served, notes=[*served.notes, *self._notes_on_fine_tuned(served)])
        self.check()
        self._check_unchanged()
        served = self._with_other_networks(replace(served, notes=[*served.notes, *self._notes_on_new_labels()]))
        if not self.part and (region := self.foreign.region(self.settings_for_importer())):
            return replace(served, coarse=self._coarse(region), margin_mm=region.margin_mm)
        if served.settings.speed == "fast" and len(served.parts) > 1 and (region := self.foreign.scout()):
            # A Run can do without a scout, so it must not wait for a download, or fail where there is no internet.
            if self._stage(region.model).parts():
                return replace(served, scout=self._coarse(region), margin_mm=region.margin_mm)
            command = f"lowmem models {region.model.name} --download"
            return replace(served, notes=[*served.notes, f"speed=fast is faster still after '{command}'."])
        return served

    def _coarse(self, region: Region) -> Served:
        # It finds all of its structures, since asking for some would have it look for a region in turn.
        coarse = self._stage(region.model).served()
        return replace(coarse, settings=coarse.settings.model_copy(update={"structures": region.structures}))

    def _with_other_networks(self, served: Served) -> Served:
        """Add to foreign weights the other parts of their model, or its further folds and its previous stage."""
        (first, *others), settings, path = self.parts(), served.settings, served.checkpoint.path
        if others and (path != first.files[0] or settings.ensemble):
            raise LowmemError(
                f"Model {self.name!r} has {1 + len(others)} networks, so neither other weights nor an 'ensemble' can "
                "be given for it. Set 'structures' to some that one of its networks finds."
            )
        for other in {path, *settings.ensemble} - {*first.files} if first.files[0].is_file() else ():
            require_same_training(other, first.files[0])
        if others or list(first.trained["labels"]) != list(settings.labels):
            files = zip((first, *others), (path, *(part.files[0] for part in others)), strict=True)
            parts = tuple(replace(self, part=part).served_with(meta_checkpoint(file)) for part, file in files)
            notes = [note for each in (served, *parts) for note in each.notes]
            return replace(served, parts=parts, notes=list(dict.fromkeys(notes)))
        members = first.files[1:] if path == first.files[0] else ()
        settings = settings.model_copy(update={"ensemble": (*members, *settings.ensemble)})
        before = self._stage(self.foreign, first.previous_stage).served() if first.previous_stage else None
        notes = [*served.notes, *first.notes, *(before.notes if before else ())]
        return replace(served, settings=settings, previous_stage=before, notes=list(dict.fromkeys(notes)))

    def _stage(self, foreign: ForeignModel, part: Part | None = None) -> "ImportedModel":
        """Return a coarse model or a cascade's first stage, which shares only this model's resources."""
        shared = {*_SHARED_WITH_STAGES, *(_SHARED_IN_A_CASCADE if part else ())}
        stated = {name: value for name, value in merge(self.stated, self.requested).items() if name in shared}
        return ImportedModel(
            foreign.name,
            self.weights_dir,
            foreign.defaults,
            stated,
            False,
            {},
            foreign=foreign,
            part=part,
            is_stage=True,
        )

    def _run_settings(self, weights: Checkpoint | None) -> Settings:
        """Stated `labels` choose the structures and give them their values, so that a mask can be trained on."""
        settings = super()._run_settings(weights)
        if self.part:
            return settings.model_copy(update={"structures": ()})
        if weights and not weights.is_foreign:
            return _with_its_paint_order(settings, self.stated)
        labels, stated = self.foreign.defaults["labels"], self.stated.get("labels", {})
        if known := {own: value for name, value in stated.items() for own in spelt_as([name], labels)}:
            # The other labels are in no mask, and get values that no label file is likely to hold.
            spare = (value for value in itertools.count(2**16 - 1, -1) if value not in stated.values())
            labels = {name: known.get(name) or next(spare) for name in labels}
        elif stated:
            labels = stated
        structures = spelt_as(settings.structures, known) if known else ()
        return settings.model_copy(
            update={"labels": labels, "structures": structures or tuple(known) or settings.structures}
        )

    def _to_start_from(self, stored: Layer, weights: Checkpoint | None) -> Layer:
        """Train learns the `structures`, with the whole model's values, and keeps what it has learnt before."""
        wanted = self.settings_for_importer()
        own: dict[str, int] = stored.get("labels") or wanted.labels
        if weights and not weights.is_foreign:
            added = {name: wanted.labels[name] for name in wanted.structures if not spelt_as([name], own)}
            free = itertools.count(max([*own.values(), *wanted.labels.values()]) + 1)
            labels = own | {name: next(free) if value in own.values() else value for name, value in added.items()}
        else:
            labels = {name: wanted.labels[name] for name in spelt_as(own, wanted.mask_labels)}
        return stored | {"labels": labels or own} | ({"learning_rate": _FINE_TUNING_RATE} if wanted.pretrained else {})

    def training_settings(self) -> Settings:
        return _with_its_paint_order(super().training_settings(), self.stated)

    def _check_structures(self, settings: Settings, checkpoint: Checkpoint) -> None:
        """A structure that the next Train will add to fine-tuned weights must not stop Run from finding the others."""
        if not checkpoint.is_foreign:  # `check` has seen to foreign weights.
            check_structures(
                settings.structures,
                self.foreign.defaults["labels"] | self.configured.labels | settings.labels,
                self.name,
            )
            if not settings.mask_labels:
                raise LowmemError(f"{_lacking(checkpoint, settings.structures)} {self._way_back()}")

    def _notes_on_new_labels(self) -> list[str]:
        stated = () if self.part else self.stated.get("labels", ())
        new = [name for name in stated if not spelt_as([name], self.foreign.defaults["labels"])]
        if new and len(new) == len(stated):
            raise UntrainedError(f"{self.foreign.name} knows none of the labels of {self.name!r}. Train it first.")
        return (
            [f"{self.foreign.name} does not know {list_text(new)}, so the mask lacks that until you Train."]
            if new
            else []
        )

    def _labels_on_offer(self) -> Collection[str]:
        labels = self.foreign.defaults["labels"]
        return spelt_as(self.stated.get("labels", ()), labels) or labels

    def _notes_on_fine_tuned(self, served: Served) -> list[str]:
        settings, checkpoint = served.settings, served.checkpoint
        if checkpoint.path != self.published_path:
            return []
        if not checkpoint.origin:
            return [
                f"{checkpoint.path} is used, though it was not fine-tuned from {self.foreign.name}. {self._way_back()}"
            ]
        asked = settings.structures or (() if "labels" in self.stated else self.foreign.defaults["labels"])
        lacking = [name for name in asked if not spelt_as([name], settings.labels)]
        return [f"{_lacking(checkpoint, lacking)} {self._way_back()}"] if lacking else []

    def _way_back(self) -> str:
        return (
            f"To run {self.foreign.name} itself, use 'lowmem restore --imported' with the same --model and --app, or "
            "give it another name with a model file that 'extends' it."
        )

    def _origins(self) -> list[str]:
        """List what tells this foreign model from any other, for each of its folds."""
        settings, origins = self.settings_for_importer(), []
        for each in (settings.model_copy(update={"folds": (), "structures": (), "weights": None}), settings):
            with suppress(LowmemError, OSError):
                origins += self.foreign.origins(each)
        return origins

    def _published_origin(self) -> str:
        with suppress(LowmemError, OSError):
            return meta_checkpoint(self.published_path).origin
        return ""

    def _check_origin(self) -> None:
        """Refuse to serve or replace weights that were fine-tuned from another model which has the same name."""
        if (origin := self._published_origin()) and (origins := self._origins()) and origin not in origins:
            raise LowmemError(
                f"{self.published_path} was fine-tuned from another model than this {self.foreign.name}. To use those "
                f"weights, give that file as the model. {self._way_back()}"
            )

    def _check_unchanged(self) -> None:
        """Refuse a model whose files have come to say something else since a server has read them."""
        if self.find_again and not self.part:
            now, settings = self.find_again(), self.settings_for_importer()
            if now is None or (now.defaults, now.parts(settings)) != (self.foreign.defaults, self.parts()):
                raise LowmemError(f"The files of {self.foreign.name} have changed since they were read. Start again.")


def _lacking(checkpoint: Checkpoint, names: Sequence[str]) -> str:
    return f"The fine-tuned weights {checkpoint.path} have not learnt {list_text(names)}."


def _with_its_paint_order(settings: Settings, stated: Mapping[str, object]) -> Settings:
    """Drop the labels that fine-tuning leaves out from the foreign model's `paint_order`."""
    kept = [name for name in settings.paint_order if "paint_order" in stated or spelt_as([name], settings.labels)]
    return settings.model_copy(update={"paint_order": tuple(kept)})
