"""Choose the scan that Next Sample offers, and score how uncertain a model is of each unlabelled scan."""

import json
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
from lowmem_app.datastore.catalog import strategy_offers
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies

logger = logging.getLogger(__name__)


class ByName(Strategy):
    """This strategy offers the unlabelled scan whose id `choose` picks, such as the first or the last."""

    def __init__(self, choose: Callable[[list[str]], str], description: str) -> None:
        super().__init__(description)
        self._choose = choose

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        images = datastore.get_unlabeled_images(request.get("label_tag"), request.get("labels"))
        return {"id": self._choose(images)} if images else None


class LeastRecent(Random):
    """The longer ago a scan was offered, the likelier it is. MONAI Label's version copies every record for that."""

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        strategy, now = request.get("strategy") or "random", int(time.time())
        catalog = datastore.catalog if isinstance(datastore, Studies) else None
        if catalog and (never_offered := catalog.unlabelled.difference(catalog.offered.get(strategy, ()))):
            return {"id": random.choice(list(never_offered)), "weight": now}
        weights = {image: max(now - offered, 1) for image, offered, _ in _unlabelled_scans(datastore, strategy)}
        if not weights:
            return None
        (image,) = random.choices(list(weights), list(weights.values()))
        return {"id": image, "weight": weights[image]}


class MostUncertain(Epistemic):
    """The scan with the highest score comes first. MONAI Label's version copies every record and logs every score."""

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        now, ranks = int(time.time()), []
        for image, offered, info in _unlabelled_scans(datastore, request["strategy"]):
            score = info.get(self.key)
            ranks.append((min(now - offered, self.reset), score if isinstance(score, float | int) else 0, image))
        if not ranks:
            return None
        waited, score, image = max(ranks)
        return {"id": image, "epistemic_entropy": {"score": score, "ts": waited}}


def _unlabelled_scans(studies: Any, strategy: str) -> Iterator[tuple[str, float, dict[str, Any]]]:
    """Yield each unlabelled scan's id, the time at which `strategy` last offered it (or 0), and its info."""
    if not isinstance(studies, Studies):
        for image in studies.get_unlabeled_images():
            info = studies.get_image_info(image)
            yield image, strategy_offers(info).get(strategy, {}).get("ts", 0), info
        return
    catalog = studies.catalog
    offered = catalog.offered.get(strategy, set())
    for image in list(catalog.unlabelled):
        if record := catalog.records.objects.get(image):
            info = record["image"]["info"]
            yield image, strategy_offers(info).get(strategy, {}).get("ts", 0) if image in offered else 0, info


class UncertaintyScoring(ScoringMethod):
    """This method stores a score with each unlabelled scan, and a digest of all that the score depends on."""

    def __init__(self, model: Model, samples: int) -> None:
        super().__init__(f"How unsure {model.name} is of each scan without a label")
        self.name = f"{model.name}_epistemic"
        self._model, self._samples = model, samples
        self._all_scored_in: object = None  # the states of the model and the folder when no score was last due

    def strategy(self) -> Strategy:
        return MostUncertain(key=self.name, desc=f"The scan that {self._model.name} is least sure of")

    def is_due(self, studies: Studies) -> bool:
        """Tell whether a scan lacks a current score. Next Sample asks this, so it looks only after a change."""
        state = (self._model_state(), studies.catalog.version)
        if state != self._all_scored_in and next(self._unscored(studies), None) is not None:
            return True
        self._all_scored_in = state
        return False

    def _unscored(self, datastore: Any) -> Iterator[str]:
        """Yield the ids of the scans that lack a current score. There are none until the model has weights."""
        images = datastore.get_unlabeled_images() if self._model.weights_path() else []
        state, key = self._model_state(), f"{self.name}_of"
        return (each for each in images if datastore.get_image_info(each).get(key) != _digest(state, datastore, each))

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any]:
        most = request.get("max_samples")
        images, faults = sorted(self._unscored(datastore))[: most if isinstance(most, int) and most > 0 else None], {}
        for image in images:
            inputs = _digest(self._model_state(), datastore, image)  # taken first, so a change meanwhile is noticed
            try:
                score = uncertainty(Path(datastore.get_image_uri(image)), self._model, self._samples)
            except LowmemError as error:
                logger.warning("%s is not scored. %s", image, error)
                faults[image] = str(error)
            else:
                logger.info("Uncertainty of %s: %.4g", image, score)
                with suppress(HTTPException):  # the scan has been deleted meanwhile, or the fault is logged already
                    datastore.update_image_info(image, {self.name: score, f"{self.name}_of": inputs})
        return {"executed": len(images) - len(faults), "errors": faults}

    def _model_state(self) -> str:
        """Describe the weights and the settings that a score depends on."""
        weights = [path] if (path := self._model.weights_path()) else []
        now = self._model.run_settings()
        names = (*TRAINED, "padding", *changed_input_mode(now), "seed")  # stored digests depend on this order
        values = now.model_dump(mode="json", include=set(names))
        settings = json.dumps({name: values[name] for name in names}, separators=(",", ":"), ensure_ascii=False)
        return f"{file_signature(*weights)} {settings} {self._samples}"


def _digest(model_state: str, datastore: Any, image: str) -> str:
    if isinstance(datastore, Studies | ArchiveStudies):
        return digest(f"{model_state} {datastore.signature(image)}")
    return digest(f"{model_state} {file_signature(Path(datastore.get_image_uri(image)))}")
