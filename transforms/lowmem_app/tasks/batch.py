"""Run a model on many scans of the datastore."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.tasks.batch_infer import BatchInferTask

from lowmem.devices.gpu import gpu_names
from lowmem.models.model import Model
from lowmem.utils.progress import Progress, counting, log_progress

logger = logging.getLogger(__name__)


def run_batch(model: Model, request: dict[str, Any], datastore: Any, infer: Callable[..., Any]) -> dict[str, Any]:
    """Segment one scan at a time on each device, since a Run plans for the free memory. A bad scan is skipped."""

    def infer_or_skip(scan_request: dict[str, Any], datastore: Any) -> dict[str, Any]:
        try:
            return infer(scan_request, datastore)
        except Exception as error:
            reason = error.detail if (is_refusal := isinstance(error, HTTPException)) else repr(error)
            logger.warning("Skipping %s: %s", scan_request["image"], reason, exc_info=not is_refusal)
            return {"error": reason}
        finally:
            with lock:  # Each GPU has a thread.
                advance(1)

    device, gpus = request.get("device") or model.configured.device, len(gpu_names())
    on_all_gpus = bool(gpus > 1 and request.get("multi_gpu", True) and device in ("auto", "cuda"))
    devices = {"device": device, "multi_gpu": on_all_gpus, "max_workers": gpus if on_all_gpus else 1}
    task, lock = BatchInferTask(), threading.Lock()
    count, most = len(task.get_images(request, datastore)), request.get("max_batch_size", 0)
    log_progress(first := Progress("Scans", 0, min(count, most) if most > 0 else count, None))
    with counting(first.what, first.total) as advance:
        results = task(request | devices, datastore, infer_or_skip)
    if (faults := [result.get("error") for result in results.values()]) and all(faults):
        raise HTTPException(400, f"No scan of the batch could be segmented. {faults[0]}")
    return results
