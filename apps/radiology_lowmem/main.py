"""The MONAI Label app. It turns requests into calls of `lowmem`, which does the work."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.first import First
from monailabel.tasks.activelearning.random import Random

from lib.conf import models_from_conf, serves_trainers
from lib.infer import Segment
from lib.refusals import check_train_requests, refusing
from lib.train import Train
from lowmem import LowmemError
from lowmem.doctor import examine

logger = logging.getLogger(__name__)


class RadiologyLowmem(MONAILabelApp):
    """Built anew in every training subprocess, so construction loads no network and downloads nothing."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self._models = models_from_conf(conf or {}, Path(app_dir))
        super().__init__(
            app_dir=app_dir,
            studies=studies,
            conf=conf or {},
            name="MONAILabel - Radiology, low memory",
            description="Segmentation in memory that follows the window, not the scan",
            version=version("radiology-lowmem"),
        )

    def init_infers(self) -> dict[str, Segment]:
        return {name: Segment(model) for name, model in self._models.items()}

    def init_trainers(self) -> dict[str, Train]:
        served = self._models if serves_trainers(self.conf) else {}
        return {name: Train(model, trainer_names=list(served)) for name, model in served.items()}

    def init_strategies(self) -> dict[str, Any]:
        return {"random": Random(), "first": First()}

    def on_init_complete(self) -> None:
        check_train_requests()
        for finding in examine({model.configured.cache_dir for model in self._models.values()}):
            logger.log(logging.WARNING if finding.is_fault else logging.INFO, "%s", finding)
        for name, model in self._models.items():
            try:
                logger.info("Model %r is served with %s", name, model.served().checkpoint.path)
            except LowmemError as error:
                logger.warning("Run is not possible yet. %s", error)
        super().on_init_complete()

    def info(self) -> dict[str, Any]:
        info = super().info()
        # Slicer makes a segment for each of these: what can be trained, then what older weights still find.
        to_train = [label for model in self._models.values() for label in model.training_settings().labels]
        info["labels"] = list(dict.fromkeys([*to_train, *info["labels"]]))
        # Clients read the first entry only.
        latest_first = sorted(info["train_stats"].items(), key=lambda item: -item[1].get("start_ts", 0))
        info["train_stats"] = dict(latest_first)
        return info

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        _task(self._infers, request)
        image = str(request.get("image"))
        if not Path(image).is_file() and not (datastore or self.datastore()).get_image_uri(image):
            raise HTTPException(404, f"There is no scan {image!r} in {self.studies}.")
        with refusing():
            return super().infer(request, datastore)

    def check_train(self, request: dict[str, Any]) -> None:
        """Runs in the server, just before the trainer's process is started."""
        with refusing():
            _task(self._trainers, request).check(request, self.datastore())


def _task(tasks: dict[str, Any], request: dict[str, Any]) -> Any:
    if request.get("model") not in tasks:
        raise HTTPException(404, f"There is no model {request.get('model')!r}. Choose from: {', '.join(tasks)}.")
    return tasks[request["model"]]
