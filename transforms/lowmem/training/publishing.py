"""Hand better weights to Run, and keep those that they replace."""

import logging
from contextlib import suppress

import torch

from lowmem.cache.keys import file_signature
from lowmem.errors import LowmemError
from lowmem.memory.estimate import profile_of
from lowmem.models.checkpoint import read_checkpoint, write_checkpoint
from lowmem.models.model import Model
from lowmem.models.training_ranges import TrainingRanges
from lowmem.reporting.history import History
from lowmem.settings.schema import TrainSettings
from lowmem.utils.backups import keep_copy
from lowmem.utils.disk import require_disk

logger = logging.getLogger(__name__)


class Publisher:
    """Make one only while holding the model's training lock."""

    def __init__(
        self,
        model: Model,
        settings: TrainSettings,
        training_ranges: TrainingRanges,
        history: History,
        bar: float | None,
    ) -> None:
        """`bar` is the Dice to reach, on this run's held-out cases."""
        self._model = model
        self._settings = settings
        self._training_ranges = training_ranges
        self._history = history
        self._bar = bar
        # Of the weights that this run published last.
        self._own_signature = file_signature(model.published_path) if history.published else ""
        first, unpublished = model.weights_path(), model.unpublished_path
        is_first = first and first.is_file() and unpublished.is_file() and first.samefile(unpublished)
        self._first_signature = file_signature(unpublished) if is_first else ""

    def offer(self, network: torch.nn.Module, dice: float | None, is_best: bool) -> bool:
        """Publish weights that are no worse than the served ones, and say whether they were.

        Without a score there is nothing to compare. The best weights of a run that falls short are kept aside.
        """
        model, history = self._model, self._history
        content = network, self._settings, self._training_ranges, history.run, model.is_builtin, history.trained_on
        if dice is None or self._bar is None or dice >= self._bar:
            if file_signature(model.published_path) != self._own_signature:  # also if put there meanwhile
                keep_served_weights(model)
            write_checkpoint(model.published_path, *content)
            self._own_signature = file_signature(model.published_path)
            history.published, self._bar = True, dice
            return True
        if is_best:
            self._keep_first_weights()
            write_checkpoint(model.unpublished_path, *content)
        return False

    def _keep_first_weights(self) -> None:
        """If the run began with the unpublished weights of an earlier one, which it is about to replace."""
        path = self._model.unpublished_path
        if self._first_signature and file_signature(path) == self._first_signature:
            copy = keep_copy(path, self._model.run_dir / "started_from", ".pt")
            logger.warning("%s, with which this run began, is replaced. It is kept as %s", path, copy)


def has_published(model: Model, history: History) -> bool:
    """By the weights themselves, since a kill may have come before the history was saved."""
    with suppress(LowmemError):
        return history.steps > 0 and read_checkpoint(model.published_path).run == history.run
    return False


def keep_served_weights(model: Model) -> None:
    """Call this before other weights are published. The copies are the record of what has been served."""
    if (path := model.without_chosen_weights().weights_path()) and path.is_file():
        copy = keep_copy(path, model.earlier_dir, ".pt")
        logger.info("The weights that were served until now are kept as %s", copy)


def require_room_for_weights(model: Model, settings: TrainSettings) -> None:
    """For the new ones, and for the copy of those that they replace."""
    require_disk(model.weights_dir, 2 * profile_of(settings).weight_bytes, "saving the weights")
