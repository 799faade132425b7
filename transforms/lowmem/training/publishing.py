"""Hand better weights to Run, and keep those that they replace."""

import logging

import torch

from lowmem.cache.keys import file_signature
from lowmem.disk import require_disk
from lowmem.earlier import keep_copy
from lowmem.memory.estimate import outline_of
from lowmem.models.checkpoint import write_checkpoint
from lowmem.models.experience import Experience
from lowmem.models.model import Model
from lowmem.models.settings import Settings

logger = logging.getLogger(__name__)


class Publisher:
    """Make one only while holding the model's training lock."""

    def __init__(self, model: Model, settings: Settings, experience: Experience, served_dice: float | None) -> None:
        self._model = model
        self._settings = settings
        self._experience = experience
        self.served_dice = served_dice  # on this run's held-out cases
        self.best_dice: float | None = None  # of this run
        self.published = False
        self._own_signature = ""  # of the weights that this run published last
        self.unpublished_path = model.run_dir / "unpublished.pt"

    def offer(self, network: torch.nn.Module, dice: float | None) -> bool:
        """Publish weights that are no worse than the served ones. Return whether they are this run's best.

        Without a score there is nothing to compare, and the newest weights count as the best.
        """
        improved = dice is None or self.best_dice is None or dice > self.best_dice
        if improved:
            self.best_dice = dice
        if dice is None or self.served_dice is None or dice >= self.served_dice:
            if file_signature(self._model.published_path) != self._own_signature:  # also if put there meanwhile
                keep_served_weights(self._model)
            write_checkpoint(self._model.published_path, network, self._settings, self._experience)
            self._own_signature = file_signature(self._model.published_path)
            self.published, self.served_dice = True, dice
        elif improved:
            write_checkpoint(self.unpublished_path, network, self._settings, self._experience)
        return improved


def keep_served_weights(model: Model) -> None:
    """Call this before the published weights are replaced."""
    if model.published_path.is_file():
        copy = keep_copy(model.published_path, model.run_dir / "earlier", ".pt")
        logger.info("The weights that were served until now are kept as %s", copy)


def require_room_for_weights(model: Model, settings: Settings) -> None:
    """For the new ones, and for the copy of those that they replace."""
    require_disk(model.weights_dir, 2 * outline_of(settings).weight_bytes, "saving the weights")
