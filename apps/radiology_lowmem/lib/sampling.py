"""Which scan Next Sample offers."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.tasks.activelearning.epistemic import Epistemic

from lowmem import LowmemError
from lowmem.cache.keys import digest, file_signature
from lowmem.inference.uncertainty import uncertainty
from lowmem.models.model import Model
from lowmem.models.settings import TRAINED, unusual

logger = logging.getLogger(__name__)


class Last(Strategy):
    def __init__(self) -> None:
        super().__init__("The last scan by name that has no label")

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        images = datastore.get_unlabeled_images(request.get("label_tag"), request.get("labels"))
        return {"id": max(images)} if images else None


class Uncertainty(ScoringMethod):
    """Keeps a score in the datastore for each scan without a label, with a digest of what it was made from."""

    def __init__(self, model: Model, samples: int) -> None:
        super().__init__(f"How unsure {model.name} is of each scan without a label")
        self.name = f"{model.name}_epistemic"
        self._model, self._samples = model, samples

    def strategy(self) -> Strategy:
        return Epistemic(key=self.name, desc=f"The scan that {self._model.name} is least sure of")

    def unscored(self, datastore: Any) -> list[str]:
        """None can be scored until there are weights."""
        images = datastore.get_unlabeled_images() if self._model.weights_path() else []
        inputs = self._inputs(datastore)
        return [image for image in images if datastore.get_image_info(image).get(f"{self.name}_of") != inputs(image)]

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any]:
        most = request.get("max_samples")
        images, faults = sorted(self.unscored(datastore))[: most if isinstance(most, int) and most > 0 else None], {}
        for image in images:
            inputs = self._inputs(datastore)(image)  # first, so that a change meanwhile has it scored again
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

    def _inputs(self, datastore: Any) -> Callable[[str], str]:
        """The digest for each scan. The model is looked at once, since Next Sample asks this of every scan."""
        weights = [path] if (path := self._model.weights_path()) else []
        now = self._model.run_settings()
        settings = now.model_dump_json(include={*TRAINED, *unusual(now), "padding", "seed"})
        return lambda image: digest(
            f"{file_signature(*weights, Path(datastore.get_image_uri(image)))} {settings} {self._samples}"
        )
