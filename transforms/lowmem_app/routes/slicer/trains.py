"""Tell Slicer how a Train has ended, and offer it the option for dialogs.

Slicer polls `/train/` while a Train runs. Once that is over it fetches `/info/`, and shows a dialog if this fails.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from monailabel.endpoints import info, train
from monailabel.interfaces.utils.app import app_instance

from lowmem.reporting.doubtful_labels import DoubtfulLabel
from lowmem.reporting.endings import ending_text
from lowmem.utils.text import list_text
from lowmem_app.routes.slicer.dialogs import Told, as_list, dialog, tooltip
from lowmem_app.routes.slicer.recognition import recognise_slicer, slicer_host
from lowmem_app.routes.subprocesses import unfinished_tasks
from lowmem_app.tasks.options import WARNING_DIALOG
from lowmem_app.tasks.train import latest_train_task

_OPENING = "The server is there, and its address is right. A Train has ended, and there is this to know:"
_ADVICE = "Click the refresh button to update the panel. The status page, at the server's address, has the report."
_UNPUBLISHED = "The new weights were not published, so Run goes on with the earlier ones."
_PUBLISHED = "It had published weights before it ended, and Run uses those. The status page can put earlier ones back."
_MOST_SKIPS = 2
_told = Told(seconds=math.inf)  # most of a Train's warnings come up again in the next
_watched: dict[str, set[str]] = defaultdict(set)  # by host, the models whose Trains its Slicer has been following
_ended: dict[str, set[str]] = {}  # the same, from when it learns of their end until its next `/info/`


def serve_slicer(has_dialogs: bool) -> None:
    """Adapt the replies that Slicer gets. `has_dialogs` is the default of the option for dialogs."""
    recognise_slicer()
    status, app_info = train.status, info.app_info

    def followed_status(all: bool = False, check_if_running: bool = False) -> Any:
        task = status(all, check_if_running)
        if (host := slicer_host()) is None or all:
            return task
        if unfinished := unfinished_tasks("train"):
            _watched[host].update(each["request"]["model"] for each in unfinished)
            return unfinished[0]  # Slicer would take the last of a queue for a Train that has ended
        if not check_if_running:
            _ended[host] = _watched.pop(host, set()) | {task["request"]["model"]}
        return task

    def shown_info() -> Any:
        content = app_info()
        if (host := slicer_host()) is None:
            return content
        news = [text for model in sorted(_ended.pop(host, ())) for text in _news(host, model, has_dialogs)]
        return dialog(_OPENING, news, _ADVICE) if news else _for_slicer(content, has_dialogs)

    train.status, info.app_info = followed_status, shown_info


def _warnings(stats: Mapping[str, Any]) -> list[str]:
    """Return what there is to know of a run that has ended, with first what says most about its weights."""
    is_done, published, skipped = stats.get("stage") == "done", stats.get("published"), stats.get("skipped", {})
    skips = [f"Skipped {case}: {reason}" for case, reason in skipped.items()]
    if len(skips) > _MOST_SKIPS:
        skips = [f"Skipped {list_text(skipped)}. The status page gives the reasons."]
    return [
        *([_UNPUBLISHED] if is_done and published is False else []),
        *([_PUBLISHED] if published and not is_done else []),
        *skips,
        *stats.get("warnings", ()),
        *(f"Check the label of {DoubtfulLabel(**each)}." for each in stats.get("doubtful_labels", ())),
    ]


def _news(host: str, model: str, has_dialogs: bool) -> list[str]:
    """Return why a Train has failed, and those of its warnings that this host has not been told."""
    task, stats = latest_train_task(model), app_instance().trainer({"model": model}).stats()
    if not task.get("request", {}).get(WARNING_DIALOG, has_dialogs) or "end_ts" not in task:
        return []
    has_failed, key = task["status"] == "ERROR" and stats.get("stage") != "done", (host, model)
    # Whether the weights have changed is news each time.
    warnings = {text: (key, task["id"]) if text in (_PUBLISHED, _UNPUBLISHED) else key for text in _warnings(stats)}
    failure = [f"The Train of {model} has failed. {task.get('error', '')}"] if has_failed else []
    return [*failure, *(f"{model}: {text}" for text in _told.news(warnings))]


def _for_slicer(content: dict[str, Any], has_dialogs: bool) -> dict[str, Any]:
    """Add the option to the tables, and the latest Train's faults to the box App Name and the models' tooltips."""
    models, trainers, name = {}, {}, content["name"]
    for key, each in content["trainers"].items():
        trainers[key] = each | {"config": each.get("config", {}) | {WARNING_DIALOG: has_dialogs}}
    for key, each in content["models"].items():
        # A dialog would break into a series of clicks, whose masks the person sees one by one anyway.
        option = {WARNING_DIALOG: has_dialogs and each["type"] == "segmentation"}
        models[key] = each | {"config": each.get("config", {}) | option}
    for position, (key, stats) in enumerate(content["train_stats"].items()):  # the latest comes first
        if messages := _faults(stats):
            how = f"{len(messages):,} warning(s)" if stats["stage"] == "done" else stats["stage"]
            name = name if position else f"⚠ Train of {key}: {how} | {name}"
            if key in models:
                text = f"{models[key]['description']}\n\nThe last Train:\n{as_list(messages)}"
                models[key]["description"] = tooltip(text)
    return content | {"name": name, "models": models, "trainers": trainers}


def _faults(stats: Mapping[str, Any]) -> list[str]:
    if stats.get("stage") in ("failed", "interrupted"):
        return [ending_text(stats), *_warnings(stats)]
    return _warnings(stats) if stats.get("stage") in ("done", "stopped") else []
