"""Start, follow and stop the subprocesses of Train, batches and scoring. None of them outlives its server."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Any

import psutil
from fastapi import HTTPException
from monailabel.endpoints import train
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks import utils
from monailabel.utils.async_tasks.task import AsyncTask
from monailabel.utils.async_tasks.utils import processes, tasks

from lowmem.utils.process_ids import exit_with_ancestor
from lowmem_app.routes.guards import call_before
from lowmem_app.routes.task_logs import TaskLog
from lowmem_app.tasks.train import NEVER_STARTED, TASK_TIME, LowmemTrainTask, last_error, latest_train_task
from lowmem_app.utils.http_errors import as_http_errors
from lowmem_app.utils.params import as_strict_json

logger = logging.getLogger(__name__)

Task = dict[str, Any]
BEGAN = "began"  # the key for the time at which a task has left the queue
_SERVER_PID = "LOWMEM_SERVER_PID"  # a server sets this variable for the subprocesses that it starts
_STOP_SECONDS = 10
_TITLES = {"train": "The training of", "batch_infer": "A batch of", "scoring": "The scoring"}
_turns = {method: threading.RLock() for method in _TITLES}  # held to add to a queue or to stop it
_working = {method: threading.Lock() for method in _TITLES}  # held by a queue's thread while it has a task
_starting = threading.Lock()  # no waiting task starts while Stop drops them


def end_with_server() -> None:
    """Make a task's subprocess end when its server does. The next server could neither show nor stop it."""
    server, main = os.environ.get(_SERVER_PID), getattr(sys.modules["__main__"], "__spec__", None)
    if server and main and main.name == app_instance.__module__:  # MONAI Label runs this module as a task
        exit_with_ancestor(int(server))


def supervise_subprocesses() -> None:
    """Check a Train while its client still waits, queue no job twice, and make Stop end all and wait for that.

    MONAI Label first shows the options to the app in a subprocess, whose early failure Slicer presents as a
    finished run.
    """
    os.environ[_SERVER_PID] = str(os.getpid())
    run, run_task = AsyncTask.run, utils._task_func

    def checked_run(
        method: str, request: Any = None, params: Any = None, force_sync: bool = False, enqueue: bool = False
    ) -> Any:
        options = {**(request or {}), **(params or {})}
        with as_http_errors(), _turn(method, force_sync):
            ahead = unfinished_tasks(method)
            if ahead and not enqueue:
                return None, f"{_describe(method, ahead[0])}. Wait for it to end, or stop it."
            for task in () if force_sync else ahead:
                if _subject(method, task["request"]) == _subject(method, options):
                    if task["request"] | {"gpus": None} == options | {"gpus": None}:  # a task overwrites its `gpus`
                        return task, f"{_describe(method, task)}."
                    return None, f"{_describe(method, task)}, with other options. Wait for it to end, or stop it."
            if method == "train":
                _explain_failures()  # before the next run replaces the stats
                if trainer := our_trainer(options):
                    trainer.check(options, app_instance().datastore())
            return run(method, request, params, force_sync, enqueue)

    AsyncTask.run, AsyncTask.stop = staticmethod(checked_run), staticmethod(_stop_all)
    utils._task_func, utils.deque = partial(_run_unless_stopped, run_task), TaskLog
    call_before(AsyncTask, "status", lambda _: _explain_failures())
    train.run = _train_all


def task_list(method: str) -> list[Task]:
    """Return all the tasks of "train", "batch_infer" or "scoring", the oldest first. A failed one has its `error`."""
    _explain_failures()
    return list(tasks(method))


def unfinished_tasks(method: str) -> list[Task]:
    """Return the task that runs or is about to, and then those that wait for it."""
    return [task for task in tasks(method) if task["status"] in ("SUBMITTED", "RUNNING")]


def our_trainer(request: dict[str, Any]) -> LowmemTrainTask | None:
    """Return the trainer that a request names, or None for one that a user has added to their copy of the app."""
    trainer = app_instance().trainer(request)
    return trainer if isinstance(trainer, LowmemTrainTask) else None


def our_trainers() -> dict[str, LowmemTrainTask]:
    return {name: each for name, each in app_instance()._trainers.items() if isinstance(each, LowmemTrainTask)}


def _turn(method: str, force_sync: bool = False) -> AbstractContextManager[Any]:
    """A task that runs within its request takes no turn, since Stop would have to wait for its end."""
    return nullcontext() if force_sync else _turns[method]


def _subject(method: str, request: dict[str, Any]) -> Any:
    return request.get("method" if method == "scoring" else "model")


def _describe(method: str, task: Task) -> str:
    state = "queued" if task["status"] == "SUBMITTED" else "running"
    return f"{_TITLES[method]} {_subject(method, task['request'])!r} is {state} already"


def _run_unless_stopped(run_task: Callable[..., None], task: Task, method: str, callback: Any = None) -> None:
    """Run a task in its queue's thread. Tell a trainer when its run starts, and when its process has ended."""
    with _working[method]:
        with _starting:
            if task["status"] == "STOPPED":
                return
            task[BEGAN] = time.time()
        trainer = our_trainer(task["request"]) if method == "train" else None
        try:
            if trainer:
                trainer.begin_run()
            run_task(task, method, callback)
        except Exception as error:  # a task that stayed unfinished would keep all others out
            logger.exception("The task's process cannot be run.")
            for process in filter(None, [processes(method).pop(task["id"], None)]):
                process.kill()
            _end(task, "ERROR", f"{type(error).__name__}: {error}")
        if trainer:
            trainer.end_run()


def stop_task(method: str, task: Task) -> None:
    """Take a waiting task out of its queue. Stopping the running one drops all that wait for it too."""
    with _turn(method):
        with _starting:
            if task in unfinished_tasks(method)[1:] and BEGAN not in task:
                _end(task, "STOPPED", NEVER_STARTED)
                return
        if task in unfinished_tasks(method):
            _stop_all(method)


def _stop_all(method: str) -> Task | None:
    """Drop the waiting tasks, and kill the running one. Return that one once it has ended."""
    with _turn(method):
        with _starting:
            first, *waiting = unfinished_tasks(method) or [{}]
            for task in waiting:
                _end(task, "STOPPED", NEVER_STARTED)
        if first:
            _kill(method, first)
        elif method == "train":
            _refuse_if_trained_elsewhere()
        return first or None


def _kill(method: str, task: Task) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while "details" not in task:  # its process is about to start
        if time.monotonic() >= deadline:
            raise HTTPException(500, "The task has not started yet, and so cannot be killed. Try again.")
        time.sleep(0.01)
    if not (process := processes(method).get(task["id"])):
        return
    _end(task, "STOPPED", "Stopped.")  # before the kill, which the queue's thread would take for a failure
    while process.poll() is None:  # Slicer may Train again at once, which needs its lock and its memory
        if time.monotonic() >= deadline + _STOP_SECONDS:
            raise HTTPException(500, f"The process {process.pid} was killed, but has not ended yet.")
        with suppress(psutil.NoSuchProcess):  # a child has ended by itself, and MONAI Label has killed no further
            utils.stop_background_task(method)
        time.sleep(0.01)
    if _working[method].acquire(timeout=_STOP_SECONDS):  # the stats and the report now say that it was stopped
        _working[method].release()


def _end(task: Task, status: str, reason: str) -> None:
    """Slicer reads the last of a stopped task's `details`, and fails if there are none."""
    task.setdefault("details", []).append(reason)
    task.update(end_ts=f"{datetime.now():{TASK_TIME}}", status=status)


def _refuse_if_trained_elsewhere() -> None:
    for name, trainer in our_trainers().items():
        if trainer.is_running():
            fault = f"Model {name!r} is being trained, but not by a task of this server, which therefore cannot stop it"
            raise HTTPException(409, f"{fault}. End that run where it was started, as with Ctrl+C for 'lowmem train'.")


def _train_all(params: dict[str, Any] | None = None, run_sync: bool = False) -> dict[str, Any]:
    """Queue every trainer, as OHIF asks. A bad option queues nothing, but a model that cannot train is skipped."""
    app, options = app_instance(), params or {}
    requests = {model: {"model": model} | (options.get(model) or {}) for model in app.info()["trainers"]}
    for request in requests.values():
        if trainer := our_trainer(request | options):
            trainer.requested_model(request | options)
    replies, refusals = {}, []
    with _turn("train", run_sync):  # a Stop that came in between would leave the later models to train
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
    """Add the key `error` to the status of each task that has failed."""
    for method in _TITLES:
        for task in tasks(method):
            if task["status"] == "ERROR" and "error" not in task:
                is_latest = method == "train" and task is latest_train_task(task["request"].get("model"))
                stats = app_instance().trainer(task["request"]).stats() if is_latest else {}
                task["error"] = as_strict_json(stats.get("error") or last_error(task, is_training=method == "train"))
