"""Which scan Next Sample offers."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.tasks.activelearning.epistemic import Epistemic
from monailabel.tasks.activelearning.random import Random

from lowmem import LowmemError
from lowmem.cache.keys import digest, file_signature
from lowmem.inference.uncertainty import uncertainty
from lowmem.models.model import Model
from lowmem.settings.layers import changed_input_mode
from lowmem.settings.schema import TRAINED
from lowmem_app.datastore.catalog import offers_of
from lowmem_app.datastore.edits import Studies

logger = logging.getLogger(__name__)


class ByName(Strategy):
    def __init__(self, choose: Callable[[list[str]], str], description: str) -> None:
        super().__init__(description)
        self._choose = choose

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        images = datastore.get_unlabeled_images(request.get("label_tag"), request.get("labels"))
        return {"id": self._choose(images)} if images else None


class LeastRecent(Random):
    """MONAI Label's, without a copy of every record: a scan is the likelier, the longer ago it was offered."""

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        if not isinstance(datastore, Studies):
            return super().__call__(request, datastore)
        catalog, strategy, now = datastore.catalog, request.get("strategy") or "random", int(time.time())
        if never_offered := catalog.unlabelled.difference(catalog.offered.get(strategy, ())):
            return {"id": random.choice(list(never_offered)), "weight": now}
        weights = {image: max(now - offered, 1) for image, offered, _ in _offers(datastore, strategy)}
        if not weights:
            return None
        (image,) = random.choices(list(weights), list(weights.values()))
        return {"id": image, "weight": weights[image]}


class LeastSure(Epistemic):
    """MONAI Label's, without a copy of every record, and without all their scores in the log."""

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        if not isinstance(datastore, Studies):
            return super().__call__(request, datastore)
        now = int(time.time())
        ranks = (
            (
                min(now - offered, self.reset),
                score if isinstance(score := info.get(self.key), float | int) else 0,
                image,
            )
            for image, offered, info in _offers(datastore, request["strategy"])
        )
        best = max(ranks, default=None)
        return {"id": best[2], "epistemic_entropy": {"score": best[1], "ts": best[0]}} if best else None


def _offers(studies: Studies, strategy: str) -> Iterator[tuple[str, float, dict[str, Any]]]:
    """Each scan without a label: its id, when `strategy` last offered it, and its info."""
    catalog = studies.catalog
    offered = catalog.offered.get(strategy, set())
    for image in list(catalog.unlabelled):
        if record := catalog.records.objects.get(image):
            info = record["image"]["info"]
            yield image, offers_of(info).get(strategy, {}).get("ts", 0) if image in offered else 0, info


class Uncertainty(ScoringMethod):
    """Keeps a score in the datastore for each scan without a label, with a digest of what it was made from."""

    def __init__(self, model: Model, samples: int) -> None:
        super().__init__(f"How unsure {model.name} is of each scan without a label")
        self.name = f"{model.name}_epistemic"
        self._model, self._samples = model, samples
        self._all_scored_in: object = None  # the state of the model and of the folder in which that was last so

    def strategy(self) -> Strategy:
        return LeastSure(key=self.name, desc=f"The scan that {self._model.name} is least sure of")

    def is_due(self, studies: Studies) -> bool:
        """Next Sample asks this, so the scans are looked at only after a change."""
        state = (self._state(), studies.catalog.version)
        if state != self._all_scored_in and next(self._unscored(studies), None) is not None:
            return True
        self._all_scored_in = state
        return False

    def _unscored(self, datastore: Any) -> Iterator[str]:
        """None can be scored until there are weights."""
        images = datastore.get_unlabeled_images() if self._model.weights_path() else []
        state, key = self._state(), f"{self.name}_of"
        return (each for each in images if datastore.get_image_info(each).get(key) != _inputs(state, datastore, each))

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any]:
        most = request.get("max_samples")
        images, faults = sorted(self._unscored(datastore))[: most if isinstance(most, int) and most > 0 else None], {}
        for image in images:
            inputs = _inputs(self._state(), datastore, image)  # first, so that a change meanwhile has it scored again
            try:
                score = uncertainty(Path(datastore.get_image_uri(image)), self._model, self._samples)
            except LowmemError as error:
                logger.warning("%s is not scored. %s", image, error)
                faults[image] = str(error)
            else:
                logger.info("Uncertainty of %s: %.4g", image, score)
                with suppress(HTTPException):  # it has been deleted meanwhile, or the fault is logged
                    datastore.update_image_info(image, {self.name: score, f"{self.name}_of": inputs})
        return {"executed": len(images) - len(faults), "errors": faults}

    def _state(self) -> str:
        """Of all in the model that a score depends on."""
        weights = [path] if (path := self._model.weights_path()) else []
        now = self._model.run_settings()
        settings = now.model_dump_json(include={*TRAINED, *changed_input_mode(now), "padding", "seed"})
        return f"{file_signature(*weights)} {settings} {self._samples}"


def _inputs(state: str, datastore: Any, image: str) -> str:
    is_local = isinstance(datastore, Studies)
    return digest(
        f"{state} {datastore.signature(image) if is_local else file_signature(Path(datastore.get_image_uri(image)))}"
    )
