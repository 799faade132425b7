"""List the Runs, trainings, batches and scorings that are under way or have ended, and start and stop them."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.task import AsyncTask

from lowmem.reporting.stats import ENDED
from lowmem.utils.progress import Progress
from lowmem_app.datastore.dicomweb import ArchiveStudies
from lowmem_app.routes.run_records import RunRecord, runs
from lowmem_app.routes.subprocesses import BEGAN, Task, our_trainers, stop_task, task_list, unfinished_tasks
from lowmem_app.routes.task_logs import TaskLog

_KINDS = {"train": "Train", "batch_infer": "Batch", "scoring": "Scoring"}  # by MONAI Label's name for each
_STATES = {"SUBMITTED": "waiting", "RUNNING": "running", "DONE": "done", "STOPPED": "stopped", "ERROR": "failed"}
_UNFINISHED = ("waiting", "running")
_MOST_WITHOUT_WARNINGS, _MOST_SKIPS = 10, 4


@dataclass(frozen=True)
class JobRow:
    """This is a job as the status page shows it. One that another program has started has no `id`."""

    id: str
    kind: str
    model: str
    state: str
    start_ts: float
    scan: str = ""
    seconds: float | None = None  # It is None until the job has begun.
    steps: list[Progress] = field(default_factory=list)  # The outermost loop is first.
    memory: Mapping[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str = ""
    log: list[str] = field(default_factory=list)


def unfinished_jobs() -> list[JobRow]:
    jobs = [*map(_of_run, runs.unfinished()), *(job for job in _tasks() if job.state in _UNFINISHED)]
    ours = {job.model for job in jobs if job.kind == "Train"}
    for name, trainer in our_trainers().items():
        if name not in ours and (stats := trainer.stats()) and stats.get("stage") not in ENDED and trainer.is_running():
            start, memory = stats.get("start_ts", 0), stats.get("memory", {})
            jobs.append(JobRow("", "Train", name, "running", start, "", time.time() - start, _epochs(stats), memory))
    return sorted(jobs, key=lambda job: job.state != "running")


def recent_jobs() -> list[JobRow]:
    """Return the latest jobs first. Clicks come by the dozen, and must not push a warning or a failure out of sight."""
    jobs = [*map(_of_run, runs.recent()), *(job for job in _tasks() if job.state not in _UNFINISHED)]
    jobs.sort(key=lambda job: -job.start_ts - (job.seconds or 0))
    shown: dict[object, JobRow] = {job.id: job for job in jobs[:_MOST_WITHOUT_WARNINGS]}
    seen = set()
    for job in jobs:
        if (job.warnings or job.error) and (trouble := (job.model, job.scan, job.error, *job.warnings)) not in seen:
            seen.add(trouble)
            shown[job.id] = job
    return list(shown.values())


def start_training(model: str) -> str:
    """Train with the model's own settings, as Slicer's button does if no option has been changed."""
    task, refusal = AsyncTask.run("train", {"model": model}, enqueue=True)
    if task is None:
        raise HTTPException(409, refusal)
    return f"The training of {model} is under Jobs."


def stop_job(id: str) -> str:
    """Stop a job only if it is still under way, since the page may be a moment behind."""
    for run in runs.unfinished():
        if run.id == id:
            run.cancel.set()
            return "The Run stops after its current step."
    for method in _KINDS:
        if task := next((each for each in unfinished_tasks(method) if each["id"] == id), None):
            stop_task(method, task)
            return f"{_KINDS[method]} is stopped."
    raise HTTPException(409, "That job has ended already.")


def _of_run(run: RunRecord) -> JobRow:
    progress, job = run.progress, run.job  # The Run's thread may clear them.
    steps = progress.nested() if progress else []
    seconds = time.time() - run.start_ts if run.state == "running" else run.seconds
    memory = job.report() if job else run.memory
    scan = studies.title(run.scan) if isinstance(studies := app_instance().datastore(), ArchiveStudies) else run.scan
    return JobRow(
        run.id, "Run", run.model, run.state, run.start_ts, scan, seconds, steps, memory, run.warnings, run.error
    )


def _tasks() -> Iterator[JobRow]:
    return (_of_task(method, task) for method in _KINDS for task in task_list(method))


def _of_task(method: str, task: Task) -> JobRow:
    state, log = _STATES[task["status"]], task.get("details", ())
    model = str(task["request"].get("model") or task["request"].get("method"))
    end = _seconds(task["end_ts"]) if "end_ts" in task else time.time()
    start, seconds = (task[BEGAN], max(end - task[BEGAN], 0)) if BEGAN in task else (end, None)
    job = JobRow(task["id"], _KINDS[method], model, state, start, "", seconds, error=task.get("error", ""), log=[*log])
    if isinstance(log, TaskLog):
        skips = [f"It has skipped {scan}. {reason}" for scan, reason in islice(log.skipped.copy().items(), _MOST_SKIPS)]
        count = [f"It has skipped {len(log.skipped):,} scan(s), which the list of scans names."] * (len(skips) > 1)
        job = replace(job, steps=log.steps(), warnings=[*count, *skips])
    if state == "running" and method == "train":
        stats = app_instance()._trainers[model].stats()
        job = replace(job, steps=[*_epochs(stats), *job.steps[-1:]], memory=stats.get("memory", {}))
    return job


def _epochs(stats: Mapping[str, Any]) -> list[Progress]:
    if stats.get("stage") != "training":
        return []
    return [Progress("Epochs", stats["epoch"], stats["total_epochs"], stats.get("seconds_left"))]


def _seconds(local_time: str) -> float:
    return datetime.fromisoformat(local_time).timestamp()
