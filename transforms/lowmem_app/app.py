"""The MONAI Label app. It turns requests into calls of `lowmem`, which does the work."""

import logging
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferType
from monailabel.utils.async_tasks.utils import tasks

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.doctor import examine
from lowmem.inference.clicks import BACKGROUND
from lowmem.inference.resident import network_of, served_now
from lowmem.models.model import Model
from lowmem.utils.atomic import remove_abandoned
from lowmem_app.conf import flags_from_conf, models_from_conf, pipelines_of
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.submit_warnings import submit_warnings
from lowmem_app.datastore.uploads import require_one_file
from lowmem_app.routes.downloads import serve_downloads
from lowmem_app.routes.guards import guard_routes
from lowmem_app.routes.run_queue import preparations, serve_runs_in_a_thread
from lowmem_app.routes.sessions import TidySessions
from lowmem_app.routes.subprocesses import end_with_server, watch_train_tasks
from lowmem_app.routes.threads import serve_in_threads
from lowmem_app.routes.weights_upload import check_uploaded_weights
from lowmem_app.tasks.active_learning import ByName, LeastRecent, Uncertainty
from lowmem_app.tasks.batch import run_batch
from lowmem_app.tasks.infer import Segment, segment_tasks
from lowmem_app.tasks.scribbles import graph_cuts
from lowmem_app.tasks.train import Train
from lowmem_app.utils.http_errors import refusing
from lowmem_app.utils.params import as_strict_json
from lowmem_app.utils.temp_files import remove_abandoned_scratch, scratch_space

logger = logging.getLogger(__name__)


class RadiologyLowmem(MONAILabelApp):
    """Built anew in every training subprocess, so construction loads no network and downloads nothing."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        end_with_server()
        self._models = models_from_conf(conf or {}, Path(app_dir))
        self._flags = flags = flags_from_conf(conf or {})
        self._segments = segment_tasks(self._models, pipelines_of(conf or {}, self._models, Path(app_dir)))
        scored = [each for each in self._models.values() if flags.epistemic_enabled and not each.configured.is_cropped]
        self._uncertainties = [Uncertainty(model, flags.epistemic_samples) for model in scored]
        super().__init__(
            app_dir=app_dir,
            studies=studies,
            conf=conf or {},
            name="MONAILabel - Radiology, low memory",
            description="Segmentation in memory that follows the window, not the scan",
            version=version("radiology-lowmem"),
        )
        self._infers_threadpool = None  # Runs have a thread of their own, without this one's time limit

    def init_datastore(self) -> Any:
        if self.studies.startswith(("http://", "https://")):
            return super().init_datastore()
        return Studies(self.studies, on_removal=self._tidy)

    def init_infers(self) -> dict[str, Any]:
        cuts = graph_cuts(next(iter(self._models.values())).configured) if self._flags.scribbles else {}
        return {**self._segments, **cuts}

    def init_trainers(self) -> dict[str, Train]:
        served = {} if self._flags.skip_trainers else self._models
        return {name: Train(model, trainer_names=list(served)) for name, model in served.items()}

    def init_strategies(self) -> dict[str, Any]:
        scored = {each.name: each.strategy() for each in self._uncertainties if not self._flags.skip_strategies}
        first, last = ByName(min, "Get First Sample"), ByName(max, "The last scan by name that has no label")
        return {"random": LeastRecent(), "first": first, "last": last, **scored}

    def init_scoring_methods(self) -> dict[str, Uncertainty]:
        return {each.name: each for each in self._uncertainties if not self._flags.skip_scoring}

    def async_scoring(self, method: str | None, params: Any = None) -> Any:
        """MONAI Label calls this at the start, at every Next Sample and after a Train. Each task is a new process."""
        busy = {
            task["request"].get("method") for task in tasks("scoring") if task["status"] in ("SUBMITTED", "RUNNING")
        }
        is_local = isinstance(studies := self.datastore(), Studies)  # an archive would download its scans to tell
        started = {}
        for name, scoring in self._scoring_methods.items():
            if method in (None, name) and name not in busy and (not is_local or scoring.is_due(studies)):
                try:
                    started[name] = super().async_scoring(name, params)
                except OSError:  # from a trainer, whose server does not listen on loopback
                    logger.info("%s is scored at the next Next Sample.", name)
        return started.get(method) if method else started

    def scoring(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        _named(self._scoring_methods, request.get("method"), "scoring method")
        return super().scoring(request, datastore)

    def on_init_complete(self) -> None:
        watch_train_tasks()
        guard_routes()  # after it, so that these come first
        serve_in_threads(is_local := isinstance(self.datastore(), Studies))
        serve_runs_in_a_thread()
        if is_local:
            serve_downloads()
        check_uploaded_weights()
        for finding in examine({model.configured.cache_dir for model in self._models.values()}):
            logger.log(logging.WARNING if finding.is_fault else logging.INFO, "%s", finding)
        for name, model in self._models.items():
            try:
                if (served := served_now(model)).settings.preload:
                    network_of(served)
                logger.info("Model %r is served with %s", name, served.checkpoint.path)
            except LowmemError as error:
                logger.warning("Run is not possible yet. %s", error)
        super().on_init_complete()

    def cleanup_sessions(self) -> None:
        """MONAI Label calls this at the start and every five minutes."""
        if self._sessions is not None:  # MONAI Label takes them for absent until one has been used
            self._sessions.remove_expired()
        self._tidy()

    def model(self, name: Any) -> Model:
        """The one whose weights the task `name` uses."""
        return _named({key: task.model for key, task in self._segments.items() if isinstance(task.model, Model)}, name)

    def info(self) -> dict[str, Any]:
        info = super().info()
        # Slicer makes a segment for each of these: what can be trained, then what older weights still find.
        info["labels"] = list(dict.fromkeys([*self._labels_to_train(), *info["labels"]]))
        if any(model["type"] == InferType.DEEPEDIT for model in info["models"].values()):
            info["labels"].append(BACKGROUND)  # whose segment takes the clicks on what is no label
        # Clients read the first entry only.
        latest_first = sorted(info["train_stats"].items(), key=lambda item: -item[1].get("start_ts", 0))
        info["train_stats"] = as_strict_json(dict(latest_first))
        return info

    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        _named(self._strategies, request.get("strategy") or "random", "strategy")
        if isinstance(studies := self.datastore(), Studies):
            studies.catalog.require_present()
        sample = super().next_sample(request)
        model = next((model for model in self._models.values() if model.weights_path()), None)
        if model and sample.get("path"):
            preparations.start(sample["id"], Path(sample["path"]), model)
        if sample and isinstance(studies, Studies) and "path" not in studies.get_image_info(sample["id"]):
            del sample["path"]  # so that Slicer downloads it
        return sample

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        task = _named(self._infers, request.get("model"))
        image, datastore = str(request.get("image")), datastore or self.datastore()
        is_local = isinstance(datastore, Studies)
        with refusing():
            if is_local and (datastore.get_image_uri(image) or not Path(image).exists()):
                return as_strict_json(_run_on_scan(task, request, datastore))
            if not Path(image).exists() and not datastore.get_image_uri(image):
                raise HTTPException(404, f"There is no scan {image!r} in {self.studies}.")
            if not (is_local and datastore.holds(Path(image).absolute())):
                require_one_file(Path(image))
            return as_strict_json(super().infer(request, datastore))

    def batch_infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        task: Segment = _named(self._segments, request.get("model"))
        with scratch_space():
            return run_batch(task.stages[0], request, datastore or self.datastore(), self.infer)

    def on_save_label(self, image_id: str, label_id: str) -> dict[str, Any]:
        """Slicer shows the reply in the details of its message."""
        super().on_save_label(image_id, label_id)
        if not isinstance(studies := self.datastore(), Studies):
            return {}
        taking_any = [name for name, model in self._models.items() if model.training_settings().clicks == "object"]
        warnings = submit_warnings(studies, label_id, self._labels_to_train(), taking_any)
        for warning in warnings:
            logger.warning("%s: %s", image_id, warning)
        return {"warnings": warnings} if warnings else {}

    def check_train_options(self, request: dict[str, Any]) -> None:
        with refusing():
            _named(self._trainers, request.get("model")).requested(request)

    def check_train(self, request: dict[str, Any]) -> None:
        """Runs in the server, just before the trainer's process is started."""
        with refusing():
            _named(self._trainers, request.get("model")).check(request, self.datastore())

    def _load_sessions(self, load: bool = False) -> TidySessions | None:
        return TidySessions(settings.MONAI_LABEL_SESSION_PATH, settings.MONAI_LABEL_SESSION_EXPIRY) if load else None

    def _labels_to_train(self) -> list[str]:
        return [label for model in self._models.values() for label in model.training_settings().labels]

    def _tidy(self) -> None:
        """Let go of the cached copies of what has been deleted, and of what a killed server left."""
        remove_abandoned(Path(tempfile.gettempdir()))
        remove_abandoned_scratch()
        for folder, limit in {
            (model.configured.cache_dir, model.configured.cache_limit) for model in self._models.values()
        }:
            try:
                Cache(folder, limit).evictor.tidy()
            except OSError as error:
                logger.warning("The cache cannot be tidied. %s", error)


def _run_on_scan(task: Any, request: dict[str, Any], studies: Studies) -> dict[str, Any]:
    """As MONAI Label does it, which would take an id for a path wherever the working folder has one of that name."""
    scan, tag = studies.require(str(request.get("image"))), request.get("label_tag") or "original"
    mask, reply = task(request | {"image": str(scan.path), "description": task.description})
    reply["warnings"] = [*reply["warnings"], *scan.warnings, *studies.catalog.series_warnings(scan)]
    label = mask
    if request.get("save_label"):
        label = studies.save_label(scan.id, mask, tag, {"model": request["model"], "params": reply})
    return {"label": label, "tag": "original", "file": mask, "params": reply}


def _named(choices: dict[str, Any], name: Any, kind: str = "model") -> Any:
    if not isinstance(name, str) or name not in choices:
        raise HTTPException(404, f"There is no {kind} {name!r}. Choose from: {', '.join(choices) or 'none'}.")
    return choices[name]
