"""Serve the status page at the server's own address. Each of its sections is fetched by itself, at its own pace."""

from contextlib import suppress
from typing import Any

import psutil
from fastapi import HTTPException
from fastapi.responses import HTMLResponse
from monailabel.interfaces.utils.app import app_instance

from lowmem.cache.entry import disk_bytes
from lowmem.cache.store import Cache
from lowmem.devices.ram import free_ram
from lowmem.doctor import examine
from lowmem.errors import DiskError
from lowmem.reporting.curves import CHART_STYLE
from lowmem.reporting.stats import ENDED
from lowmem_app.pages.frame import ADMIN, add_page, add_page_route, render
from lowmem_app.pages.jobs import recent_jobs, start_training, stop_job, unfinished_jobs
from lowmem_app.pages.model_cards import model_cards, serve_version, versions
from lowmem_app.pages.scan_list import STATES, WITH_NOTES, ScanList
from lowmem_app.routes.subprocesses import our_trainer


def serve_status_page(app: Any) -> None:
    scan_list = ScanList(app)

    def scans(state: str = "", search: str = "", page: int = 1) -> HTMLResponse:
        return render("status_scans.html", page=scan_list.page(state, search, page), states=STATES)

    style = CHART_STYLE.read_text(encoding="utf-8")
    add_page("/", "status.html", lambda: {"states": [*STATES, WITH_NOTES], "chart_style": style})
    add_page("/report", "report.html")
    add_page_route("/status/scans", scans)
    add_page_route("/status/jobs", _jobs)
    add_page_route("/status/recent", lambda: render("status_recent.html", jobs=recent_jobs()))
    add_page_route("/status/models", _models)
    add_page_route("/status/weights", _weights)
    add_page_route("/status/report", _report)
    add_page_route("/status/computer", _computer)
    add_page_route("/status/train", start_training, "POST", ADMIN)
    add_page_route("/status/stop", stop_job, "POST", ADMIN)
    add_page_route("/status/restore", serve_version, "POST", ADMIN)


def _jobs() -> HTMLResponse:
    return render("status_jobs.html", jobs=unfinished_jobs(), free=free_ram(), total=psutil.virtual_memory().total)


def _models() -> HTMLResponse:
    in_training = {job.model for job in unfinished_jobs() if job.kind == "Train"}
    return render("status_models.html", cards=model_cards(in_training), in_training=in_training, ended=ENDED)


def _weights(model: str) -> HTMLResponse:
    return render("status_weights.html", model=model, versions=versions(app_instance().model(model)))


def _report(model: str) -> HTMLResponse:
    if not (trainer := our_trainer({"model": model})) or (report := trainer.report()) is None:
        raise HTTPException(404, f"The last training of {model} has no report. One is written after the first epoch.")
    return HTMLResponse(report.encode(errors="replace"))


def _computer() -> HTMLResponse:
    limits = {each.cache_dir: each.cache_limit for each in app_instance()._settings}
    caches = []
    for folder, limit in limits.items():
        with suppress(DiskError):  # One of the findings says why.
            cache = Cache(folder)
            caches.append((cache.root, list(map(disk_bytes, cache.evictor.folders())), limit))
    return render("status_computer.html", findings=list(examine(limits)), caches=caches)
