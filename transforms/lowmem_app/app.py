"""Define the MONAI Label app. It turns requests into calls of `lowmem`, which does the work."""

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
from lowmem.inference.decoding import labels_overlap
from lowmem.inference.resident import loaded_network, served_now
from lowmem.models.model import Model
from lowmem.models.sam import SamModel
from lowmem.utils.atomic import remove_abandoned
from lowmem_app.conf import flags_from_conf, models_from_conf, pipelines_of
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.header_checks import LabelCheck
from lowmem_app.datastore.submit_warnings import submit_warnings
from lowmem_app.datastore.uploads import require_one_file
from lowmem_app.pages.api import serve_api_pages
from lowmem_app.pages.frame import serve_shared_files
from lowmem_app.pages.review import serve_review
from lowmem_app.pages.status import serve_status_page
from lowmem_app.routes.downloads import serve_downloads
from lowmem_app.routes.guards import guard_routes
from lowmem_app.routes.login import accept_signed_tokens
from lowmem_app.routes.proxy import serve_archive
from lowmem_app.routes.run_queue import prefetcher, serve_runs_in_a_thread
from lowmem_app.routes.run_records import runs
from lowmem_app.routes.sessions import TidySessions
from lowmem_app.routes.slicer.trains import serve_slicer
from lowmem_app.routes.subprocesses import end_with_server, supervise_subprocesses
from lowmem_app.routes.threads import serve_in_threads
from lowmem_app.routes.weights_upload import check_uploaded_weights
from lowmem_app.tasks.active_learning import ByName, LeastRecent, UncertaintyScoring
from lowmem_app.tasks.archive import CheckedInArchive, infer_in_archive
from lowmem_app.tasks.batch import run_batch
from lowmem_app.tasks.infer import LowmemInferTask, infer_tasks
from lowmem_app.tasks.sam import SamTask
from lowmem_app.tasks.scribbles import graph_cuts
from lowmem_app.tasks.train import LowmemTrainTask
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import as_strict_json
from lowmem_app.utils.temp_files import new_temp_folder, remove_abandoned_temp_folders

logger = logging.getLogger(__name__)


class RadiologyLowmem(MONAILabelApp):
    """Every training subprocess builds the app anew, so the constructor loads no network and downloads nothing."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        end_with_server()
        conf = conf or {}
        models = models_from_conf(conf, Path(app_dir))
        self._models = {name: model for name, model in models.items() if model.is_trainable}
        self._sam_tasks = {
            name: SamTask(model, self._labels_to_train) for name, model in models.items() if isinstance(model, SamModel)
        }
        self._settings = [model.configured for model in (*self._models.values(), *models.values())]
        self._flags = flags = flags_from_conf(conf)
        self._model_tasks = infer_tasks(self._models, pipelines_of(conf, models, Path(app_dir)))
        scored = [each for each in self._models.values() if flags.epistemic_enabled and not each.configured.is_cropped]
        self._scorings = [UncertaintyScoring(model, flags.epistemic_samples) for model in scored]
        super().__init__(
            app_dir=app_dir,
            studies=studies,
            conf=conf,
            name="MONAILabel - Radiology, low memory",
            description="Segmentation in memory that follows the patch, not the scan",
            version=version("radiology-lowmem"),
        )
        self._infers_threadpool = None  # Runs have a thread of their own, without this pool's time limit

    def init_datastore(self) -> Any:
        if self.studies.startswith(("http://", "https://")):
            return super().init_datastore()
        return Studies(self.studies, on_removal=self._delete_stale_files)

    def init_infers(self) -> dict[str, Any]:
        cuts = graph_cuts(self._settings[0]) if self._flags.scribbles else {}
        return {**self._model_tasks, **self._sam_tasks, **cuts}

    def init_trainers(self) -> dict[str, LowmemTrainTask]:
        served = {} if self._flags.skip_trainers else self._models
        return {name: LowmemTrainTask(model, trainer_names=list(served)) for name, model in served.items()}

    def init_strategies(self) -> dict[str, Any]:
        scored = {each.name: each.strategy() for each in self._scorings if not self._flags.skip_strategies}
        first, last = ByName(min, "Get First Sample"), ByName(max, "The last scan by name that has no label")
        strategies = {"random": LeastRecent(), "first": first, "last": last, **scored}
        if isinstance(self.datastore(), ArchiveStudies):
            return {name: CheckedInArchive(each) for name, each in strategies.items()}
        return strategies

    def init_scoring_methods(self) -> dict[str, UncertaintyScoring]:
        return {each.name: each for each in self._scorings if not self._flags.skip_scoring}

    def async_scoring(self, method: str | None, params: Any = None) -> Any:
        """Start scoring only where it is due. MONAI Label calls this at the start, at Next Sample and after Train."""
        busy = {job["request"].get("method") for job in tasks("scoring") if job["status"] in ("SUBMITTED", "RUNNING")}
        is_local = isinstance(studies := self.datastore(), Studies)  # an archive's scans would be downloaded to tell
        started = {}
        for name, scoring in self._scoring_methods.items():
            if method in (None, name) and name not in busy and (not is_local or scoring.is_due(studies)):
                try:
                    started[name] = super().async_scoring(name, params)
                except OSError:  # a trainer cannot reach a server that does not listen on loopback
                    logger.info("%s is scored at the next Next Sample.", name)
        return started.get(method) if method else started

    def scoring(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        _look_up(self._scoring_methods, request.get("method"), "scoring method")
        return super().scoring(request, datastore)

    def on_init_complete(self) -> None:
        """Wrap MONAI Label's routes, and log the state of the machine and the models. Only a server calls this."""
        supervise_subprocesses()
        guard_routes()  # wrapped last, so that the guards run first
        serve_in_threads(is_ours := isinstance(studies := self.datastore(), Studies | ArchiveStudies))
        serve_runs_in_a_thread()
        serve_slicer(self._flags.warning_dialog)
        if is_ours:
            serve_downloads()
        if isinstance(studies, ArchiveStudies):
            serve_archive(studies)
        check_uploaded_weights()
        accept_signed_tokens()
        serve_shared_files()
        serve_status_page(self)
        serve_api_pages()
        serve_review(self._models, self._model_tasks, self._settings[0])
        for finding in examine({each.cache_dir for each in self._settings}):
            logger.log(logging.WARNING if finding.is_fault else logging.INFO, "%s", finding)
        for name, model in self._models.items():
            try:
                if (served := served_now(model)).settings.preload:
                    for network in served.networks():
                        loaded_network(network)
                logger.info("Model %r is served with %s", name, served.checkpoint.path)
            except LowmemError as error:
                logger.warning("Run is not possible yet. %s", error)
        super().on_init_complete()

    def cleanup_sessions(self) -> None:
        """Delete expired sessions and stale files. MONAI Label calls this at the start and every five minutes."""
        if self._sessions is not None:  # MONAI Label's own test is false until a session has been used
            self._sessions.remove_expired()
        self._delete_stale_files()

    def model(self, name: Any) -> Model:
        """Return the model whose weights the inference task `name` uses."""
        models = {key: task.model for key, task in self._model_tasks.items() if isinstance(task.model, Model)}
        return _look_up(models, name)

    def info(self) -> dict[str, Any]:
        info = super().info()
        # Slicer makes a segment for each of these: what can be trained, then what older weights still find.
        info["labels"] = list(dict.fromkeys([*self._labels_to_train(), *info["labels"]]))
        if any(model["type"] == InferType.DEEPEDIT for model in info["models"].values()):
            info["labels"].append(BACKGROUND)  # its segment takes the clicks that belong to no label
        # Clients read the first entry only.
        latest_first = sorted(info["train_stats"].items(), key=lambda item: -item[1].get("start_ts", 0))
        info["train_stats"] = as_strict_json(dict(latest_first))
        return info

    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        _look_up(self._strategies, request.get("strategy") or "random", "strategy")
        if isinstance(studies := self.datastore(), Studies):
            studies.catalog.require_present()
        sample = super().next_sample(request)
        model = next((model for model in self._models.values() if model.weights_path()), None)
        is_ours = isinstance(studies, Studies | ArchiveStudies)
        if model and sample.get("path"):
            prefetcher.start(
                sample["id"], studies.require(sample["id"]).path if is_ours else Path(sample["path"]), model
            )
        if sample and is_ours and "path" not in studies.get_image_info(sample["id"]):
            del sample["path"]  # Slicer then downloads the scan
        return sample

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Run a model on the request's `image`, which is a scan's id or the path of a file, such as an upload."""
        task = _look_up(self._infers, request.get("model"))
        image, datastore = str(request.get("image")), datastore or self.datastore()
        is_local = isinstance(datastore, Studies)
        with as_http_errors():
            if is_local and (datastore.get_image_uri(image) or not Path(image).exists()):
                result = _infer_by_id(task, request, datastore)
            elif isinstance(datastore, ArchiveStudies) and not Path(image).exists():
                result = infer_in_archive(task, request, datastore)
            elif not Path(image).exists() and not datastore.get_image_uri(image):
                raise HTTPException(404, f"There is no scan {image!r} in {self.studies}.")
            else:
                if not (is_local and datastore.holds(Path(image).absolute())):
                    require_one_file(Path(image))
                result = super().infer(request, datastore)
        runs.note_reply(result["params"])
        return as_strict_json(result)

    def batch_infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        task: LowmemInferTask = _look_up(self._model_tasks, request.get("model"))
        with new_temp_folder():
            return run_batch(task.stages[0], request, datastore or self.datastore(), self.infer)

    def on_save_label(self, image_id: str, label_id: str) -> dict[str, Any]:
        """Return the warnings about a submitted label, which Slicer shows in the details of its message."""
        super().on_save_label(image_id, label_id)
        warnings = self.label_check()(label_id) if isinstance(self.datastore(), Studies | ArchiveStudies) else []
        for warning in warnings:
            logger.warning("%s: %s", image_id, warning)
        return {"warnings": warnings} if warnings else {}

    def label_check(self) -> LabelCheck:
        """Return a function that warns of what the models, as they are now, would make of a scan's label."""
        trained = {name: model.training_settings() for name, model in self._models.items()}
        class_agnostic = [name for name, each in trained.items() if each.is_class_agnostic]
        overlapping = [label for each in trained.values() if labels_overlap(each) for label in each.labels]
        aliases: dict[str, list[str]] = {}
        for label, names in (pair for each in trained.values() for pair in each.aliases.items()):
            aliases.setdefault(label, []).extend(names)
        studies, labels = self.datastore(), self._labels_to_train()
        return lambda scan: submit_warnings(studies, scan, labels, class_agnostic, overlapping, aliases)

    def trainer(self, request: dict[str, Any]) -> LowmemTrainTask:
        """Return the trainer of the model that a request names."""
        return _look_up(self._trainers, request.get("model"))

    def _init_dicomweb_datastore(self) -> ArchiveStudies:
        first = self._settings[0]
        return ArchiveStudies(
            self.studies,
            new_cache=lambda: Cache(first.cache_dir, first.cache_limit),
            declared=lambda: [model.training_settings().labels for model in self._models.values()],
        )

    def _load_sessions(self, load: bool = False) -> TidySessions | None:
        return TidySessions(settings.MONAI_LABEL_SESSION_PATH, settings.MONAI_LABEL_SESSION_EXPIRY) if load else None

    def _labels_to_train(self) -> list[str]:
        return [label for model in self._models.values() for label in model.training_settings().labels]

    def _delete_stale_files(self) -> None:
        """Delete the cached copies of deleted scans and labels, and the files that a killed server left."""
        remove_abandoned(Path(tempfile.gettempdir()))
        remove_abandoned_temp_folders()
        for folder, limit in {(each.cache_dir, each.cache_limit) for each in self._settings}:
            try:
                Cache(folder, limit).evictor.tidy()
            except OSError as error:
                logger.warning("The cache cannot be tidied. %s", error)


def _infer_by_id(task: Any, request: dict[str, Any], studies: Studies) -> dict[str, Any]:
    """Run as MONAI Label does, but never mistake a scan's id for a file of that name in the working folder."""
    scan, tag = studies.require(str(request.get("image"))), request.get("label_tag") or "original"
    mask, reply = task(request | {"image": str(scan.path), "description": task.description})
    reply["warnings"] = [*reply["warnings"], *scan.warnings, *studies.catalog.series_warnings(scan)]
    label = mask
    if request.get("save_label"):
        label = studies.save_label(scan.id, mask, tag, {"model": request["model"], "params": reply})
    return {"label": label, "tag": "original", "file": mask, "params": reply}


def _look_up(choices: dict[str, Any], name: Any, kind: str = "model") -> Any:
    if not isinstance(name, str) or name not in choices:
        raise HTTPException(404, f"There is no {kind} {name!r}. Choose from: {', '.join(choices) or 'none'}.")
    return choices[name]
