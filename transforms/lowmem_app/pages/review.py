"""Serve the viewer: its scans, masks and slices, and its buttons Run, Accept and Next."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request, Response
from isal import igzip
from monailabel.endpoints.user.auth import User, get_current_user
from monailabel.interfaces.tasks.infer_v2 import InferType
from monailabel.interfaces.utils.app import app_instance
from starlette.concurrency import run_in_threadpool

from lowmem import LowmemError
from lowmem.devices.ram import release_ram
from lowmem.models.model import Model
from lowmem.review.scan import ShownScan
from lowmem.review.slices import Plane
from lowmem.settings.schema import RunSettings
from lowmem.utils.progress import CancelledError, Progress, cancelled_by, report_progress
from lowmem.volumes.names import LAYERED
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.datastore.edits import Studies
from lowmem_app.datastore.pairing import FINAL
from lowmem_app.pages.frame import ANNOTATOR, add_page, add_page_route
from lowmem_app.pages.review_accept import accept, require_unchanged
from lowmem_app.pages.review_views import (
    MaskCopy,
    View,
    Views,
    label_title,
    open_cache,
    recorded_prediction,
    with_label,
    with_models_mask,
)
from lowmem_app.routes.run_queue import run_in_turn
from lowmem_app.tasks.infer import LowmemInferTask

T = TypeVar("T")
_POLL_SECONDS = 0.2
_CLIENT_HUNG_UP = 499
# These bound the memory, however many pages are open. Neither kind of work waits for the other, or for a Run.
_OPENED_AT_ONCE, _SLICES_AT_ONCE = 2, 3


def serve_review(models: Mapping[str, Model], tasks: Mapping[str, LowmemInferTask], fallback: RunSettings) -> None:
    """Add the routes. `models` can be trained, `tasks` can be run, and `fallback` serves where there is no task."""
    page = ReviewPage(models, tasks, fallback)
    add_page("/review/", "review.html")
    for name in ("slice", "progress", "next", "kept"):
        add_page_route(f"/review/{name}", getattr(page, name))
    for name in ("scan", "label", "run"):
        add_page_route(f"/review/{name}", getattr(page, name), method="POST")
    add_page_route("/review/accept", page.accept, method="POST", role=ANNOTATOR)


class ReviewPage:
    """Each public method is a route. The page names its long requests with a `job`, to ask how far they are."""

    def __init__(
        self, models: Mapping[str, Model], tasks: Mapping[str, LowmemInferTask], fallback: RunSettings
    ) -> None:
        self._models, self._tasks, self._fallback = models, tasks, fallback
        self._views = Views()
        self._jobs: dict[str, Progress | None] = {}
        self._opening, self._slicing = asyncio.Semaphore(_OPENED_AT_ONCE), asyncio.Semaphore(_SLICES_AT_ONCE)

    async def scan(self, request: Request, scan: str, model: str = "", job: str = "") -> dict[str, Any]:
        """Cache a scan, and describe it with the masks that it has and the models that can segment it."""

        def work() -> dict[str, Any]:
            found = (studies := _studies()).require(scan)
            with open_cache(self._settings(model)) as cache:
                view = self._views.add(View(found.id, ShownScan.open(found.path, cache)))
            infos = {tag: label["info"] for tag, label in found.record["labels"].items()}
            tags = sorted(studies.get_labels_by_image_id(found.id), key=lambda tag: (tag != FINAL, tag))
            masks = [{"tag": tag, "title": label_title(tag, infos.get(tag, {}))} for tag in tags]
            masks += [{"view": run.key, "title": run.title} for run in self._views.runs_on(view)]
            shown = view.scan.description()
            if isinstance(studies, Studies):
                shown["notes"] += [*found.warnings, *studies.catalog.series_warnings(found)]
                title, short_path = found.id, found.path.name
            else:
                title = short_path = studies.title(found.id)
            shown |= {"id": found.id, "title": title, "path": str(found.path), "short_path": short_path}
            return shown | {"masks": masks, "models": self._automatic_models(), "bare": view.description()}

        return await self._open(request, job, work)

    async def label(self, request: Request, view: str, tag: str, model: str = "", job: str = "") -> dict[str, Any]:
        """Show a stored label or prediction. One without names is read with the labels of `model`."""

        def work() -> dict[str, Any]:
            bare, studies = self._views.get(view), _studies()
            require_unchanged(bare, studies)
            if prediction := recorded_prediction(studies, bare.scan_id, tag):
                file, info = prediction
                maker = str(info["model"])
                shown = with_models_mask(bare, file, maker, info["params"], self._settings(maker))
            else:
                shown = with_label(bare, studies, tag, self._served(model), self._settings(model))
            return self._views.add(shown).description()

        return await self._open(request, job, work)

    def kept(self, view: str) -> dict[str, Any]:
        return self._views.get(view).description()

    async def run(self, request: Request, view: str, model: str, job: str = "") -> dict[str, Any]:
        bare, studies = self._views.get(view), _studies()
        if model not in (choices := await run_in_threadpool(self._automatic_models)):
            raise HTTPException(404, f"No model {model!r} works without clicks. Choose from: {', '.join(choices)}.")

        def work() -> dict[str, Any]:
            with self._reporting(job):
                options = {"model": model, "image": require_unchanged(bare, studies), "result_extension": LAYERED}
                result = app_instance().infer(options)
                require_unchanged(bare, studies)
                file = MaskCopy(Path(result["file"]), f"Run of {model} at {datetime.now():%H:%M}")
                shown = with_models_mask(bare, file, model, result["params"], self._settings(model), is_run=True)
            return self._views.add(shown).description()

        return await run_in_turn(request, work, scan=bare.scan_id, model=model)

    def progress(self, job: str) -> dict[str, Any]:
        progress = self._jobs.get(job)
        return {"has_started": job in self._jobs, "progress": progress and asdict(progress)}

    async def slice(self, request: Request, view: str, plane: str, index: int, channel: int = 0) -> Response:
        """Answer with the scan's stored values, row by row, and then with the mask's codes as uint16."""
        shown = self._views.get(view)
        async with self._slicing:
            if await request.is_disconnected():  # The page has been left while this waited.
                return Response(status_code=_CLIENT_HUNG_UP)
            body = await run_in_threadpool(_packed_slice, shown, plane, index, channel)
        return Response(body, media_type="application/octet-stream", headers={"Content-Encoding": "gzip"})

    def accept(self, view: str, user: Annotated[User, Depends(get_current_user)], agreed: str = "") -> dict[str, Any]:
        learners = {name: model.training_settings() for name, model in self._models.items()}
        return accept(app_instance(), self._views.get(view), agreed, user.username, learners)

    def next(self, after: str = "") -> dict[str, Any]:
        """Name the unlabelled scan that follows by name. After the last comes the first."""
        others = [scan for scan in _studies().get_unlabeled_images() if scan != after]
        return {"scan": min(others, key=lambda scan: (scan < after, scan), default=None)}

    def _automatic_models(self) -> list[str]:
        return [name for name, task in self._tasks.items() if task.info()["type"] == InferType.SEGMENTATION]

    def _served(self, model: str) -> str:
        """Return `model` if it is served, and else the first model that needs no clicks."""
        return model if model in self._tasks else next(iter(self._automatic_models() or self._tasks), "")

    def _settings(self, model: str) -> RunSettings:
        return self._tasks[name].stages[-1].run_settings() if (name := self._served(model)) else self._fallback

    @contextmanager
    def _reporting(self, job: str) -> Iterator[None]:
        def note(progress: Progress) -> None:
            self._jobs[job] = progress.outer if progress.is_over else progress

        self._jobs[job] = None
        try:
            with report_progress(note):
                yield
        finally:
            self._jobs.pop(job, None)

    async def _open(self, request: Request, job: str, work: Callable[[], T]) -> T:
        """Do the work in a thread beside the Runs, and cancel it if the page is left."""
        hung_up = threading.Event()

        def cancellable() -> T:
            try:
                with cancelled_by(hung_up), self._reporting(job):
                    return work()
            except CancelledError as error:
                raise HTTPException(_CLIENT_HUNG_UP, "The page was left.") from error
            finally:
                release_ram()

        async with self._opening:
            reply = asyncio.ensure_future(run_in_threadpool(cancellable))
            while not (await asyncio.wait([reply], timeout=_POLL_SECONDS))[0]:
                if await request.is_disconnected():
                    hung_up.set()
        return reply.result()


def _studies() -> Studies | ArchiveStudies:
    if not isinstance(studies := app_instance().datastore(), Studies | ArchiveStudies):
        raise LowmemError("This page needs --studies to be a folder or a DICOMweb archive.")
    return studies


def _packed_slice(view: View, name: str, index: int, channel: int) -> bytes:
    plane = Plane(name, view.scan.entry.geometry)
    parts = [plane.read(view.scan.entry, index, channel)]
    parts += [plane.read(view.mask.truth.label, index)] if view.mask else []
    return igzip.compress(b"".join(part.astype(part.dtype.newbyteorder("<")).tobytes() for part in parts), 1)
