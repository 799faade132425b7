"""Start, follow and stop the subprocesses of Train, batches and scoring. None of them outlives its server."""

import os
import subprocess
import sys
import time
from typing import Any

from fastapi import HTTPException
from monailabel.endpoints import train
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.task import AsyncTask
from monailabel.utils.async_tasks.utils import processes, tasks

from lowmem.utils.process_ids import exit_with_ancestor
from lowmem_app.routes.guards import call_before
from lowmem_app.tasks.train import last_error, latest_train_task
from lowmem_app.utils.http_errors import as_http_errors

_SERVER_PID = "LOWMEM_SERVER_PID"  # a server sets this variable for the subprocesses that it starts
_STOP_SECONDS = 10


def end_with_server() -> None:
    """Make a task's subprocess end when its server does. The next server could neither show nor stop it."""
    server, main = os.environ.get(_SERVER_PID), getattr(sys.modules["__main__"], "__spec__", None)
    if server and main and main.name == app_instance.__module__:  # MONAI Label runs this module as a task
        exit_with_ancestor(int(server))


def supervise_subprocesses() -> None:
    """Check a Train while its client still waits, add the reason to a failed one, and make Stop wait for the end.

    MONAI Label first shows the options to the app in a subprocess, whose early failure Slicer presents as a
    finished run.
    """
    os.environ[_SERVER_PID] = str(os.getpid())
    run, stop = AsyncTask.run, AsyncTask.stop

    def checked_run(
        method: str, request: Any = None, params: Any = None, force_sync: bool = False, enqueue: bool = False
    ) -> Any:
        with as_http_errors():
            if method == "train" and (enqueue or not processes(method)):  # otherwise the reply is "busy"
                _explain_failures()  # before the next run replaces the stats
                app, options = app_instance(), {**(request or {}), **(params or {})}
                app.trainer(options).check(options, app.datastore())
            return run(method, request, params, force_sync, enqueue)

    def awaited_stop(method: str) -> Any:
        running = _started_processes(method)
        task = stop(method)
        try:
            for process in running[:1]:
                process.wait(_STOP_SECONDS)  # Slicer may Train again at once, which needs its lock and its memory
        except subprocess.TimeoutExpired as error:
            raise HTTPException(500, f"The process {process.pid} was killed, but has not ended yet.") from error
        if task is None and method == "train":
            _refuse_if_trained_elsewhere()
        return task

    AsyncTask.run, AsyncTask.stop = staticmethod(checked_run), staticmethod(awaited_stop)
    call_before(AsyncTask, "status", lambda _: _explain_failures())
    train.run = _train_all


def _started_processes(method: str) -> list[subprocess.Popen]:
    """Return the tasks' processes. Wait for one that is about to start, which Stop would otherwise miss."""
    deadline = time.monotonic() + _STOP_SECONDS
    while not processes(method) and any(task["status"] == "SUBMITTED" for task in tasks(method)):
        if time.monotonic() >= deadline:
            break
        time.sleep(0.01)
    return list(processes(method).values())


def _refuse_if_trained_elsewhere() -> None:
    for name, trainer in app_instance()._trainers.items():
        if trainer.is_running():
            fault = f"Model {name!r} is being trained, but not by a task of this server, which therefore cannot stop it"
            raise HTTPException(409, f"{fault}. End that run where it was started, as with Ctrl+C for 'lowmem train'.")


def _train_all(params: dict[str, Any] | None = None, run_sync: bool = False) -> dict[str, Any]:
    """Queue every trainer, as OHIF asks. A bad option queues nothing, but a model that cannot train is skipped."""
    app, options = app_instance(), params or {}
    requests = {model: {"model": model} | (options.get(model) or {}) for model in app.info()["trainers"]}
    for request in requests.values():
        app.trainer(request | options).requested_model(request | options)
    replies, refusals = {}, []
    for model, request in requests.items():
        try:
            task, detail = AsyncTask.run("train", request, params, run_sync, enqueue=True)
        except HTTPException as refusal:
            refusals.append(refusal)
            task, detail = None, refusal.detail
        replies[model] = {"result": task, "detail": detail}
    if refusals and len(refusals) == len(replies):
        raise refusals[0]
    return replies


def _explain_failures() -> None:
    """Add the key `error` to the status of each Train that has failed."""
    for task in tasks("train"):
        if task["status"] == "ERROR" and "error" not in task:
            model = task["request"].get("model")
            stats = app_instance().info()["train_stats"].get(model, {}) if task is latest_train_task(model) else {}
            task["error"] = stats.get("error") or last_error(task)
