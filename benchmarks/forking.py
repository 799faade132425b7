"""Start processes that have torch and MONAI imported already, which is most of a trainer's or a server's start."""

import multiprocessing
import os
from typing import Any

_FOR_TRAINERS = ["lowmem.training.trainer", "monai", "torch._dynamo", "torch.utils.tensorboard"]
# MONAI Label itself cannot be among these, since it reads its settings from the environment when it is imported.
_FOR_SERVERS = ["fastapi", "uvicorn", "itk", "pydicom_seg", "dicomweb_client", "girder_client"]


def warm_context() -> Any:
    """Return a multiprocessing context that forks from one idle process, or spawns where the system cannot fork."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    if os.name != "nt":
        context.set_forkserver_preload([*_FOR_TRAINERS, *_FOR_SERVERS])
    return context
