"""Hand better weights to Run, and keep those that they replace."""

import glob
import logging
import shutil
from datetime import datetime

import torch

from lowmem.atomic import PARTIAL_SUFFIX, atomic_write
from lowmem.models.checkpoint import write_checkpoint
from lowmem.models.model import Model
from lowmem.models.settings import Settings

logger = logging.getLogger(__name__)


class Publisher:
    """Make one only while holding the model's training lock."""

    def __init__(self, model: Model, settings: Settings, served_dice: float | None) -> None:
        self._model = model
        self._settings = settings
        self.served_dice = served_dice  # on this run's held-out cases
        self.best_dice: float | None = None  # of this run
        self.published = False
        self.unpublished_path = model.run_dir / "unpublished.pt"
        # Stop kills the trainer, perhaps in the middle of a write.
        for leftover in [
            *model.weights_dir.glob(f".{glob.escape(model.published_path.name)}.*{PARTIAL_SUFFIX}"),
            *model.run_dir.rglob(f".*.pt.*{PARTIAL_SUFFIX}"),
        ]:
            leftover.unlink(missing_ok=True)

    def offer(self, network: torch.nn.Module, dice: float | None) -> bool:
        """Publish weights that are no worse than the served ones. Return whether they are this run's best.

        Without a score there is nothing to compare, and the newest weights count as the best.
        """
        improved = dice is None or self.best_dice is None or dice > self.best_dice
        if improved:
            self.best_dice = dice
        if dice is None or self.served_dice is None or dice >= self.served_dice:
            if not self.published:
                self._keep_earlier_weights()
            write_checkpoint(self._model.published_path, network, self._settings)
            self.published, self.served_dice = True, dice
        elif improved:
            write_checkpoint(self.unpublished_path, network, self._settings)
        return improved

    def _keep_earlier_weights(self) -> None:
        earlier = self._model.published_path
        if earlier.is_file():
            copy = self._model.run_dir / "earlier" / f"{datetime.now():%Y-%m-%d_%H%M%S_%f}.pt"
            with earlier.open("rb") as source, atomic_write(copy) as target:
                shutil.copyfileobj(source, target)
            logger.info("The weights that were served until now are kept as %s", copy)
