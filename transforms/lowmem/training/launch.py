"""`multi_gpu`: a process for each card of this machine, as `torchrun` would start them."""

import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.multiprocessing.spawn import ProcessException, start_processes

from lowmem.devices.gpu import gpu_names
from lowmem.devices.process_group import LostRankError, ProcessGroup, joined_group
from lowmem.errors import LowmemError
from lowmem.settings.schema import TrainSettings

T = TypeVar("T")


def gpus_to_use(settings: TrainSettings) -> int:
    wanted = settings.multi_gpu and settings.device != "cpu" and "RANK" not in os.environ
    return max(len(gpu_names()), 1) if wanted else 1


def launch(work: Callable[[ProcessGroup], T], count: int) -> T:
    """What `work`, which must pickle, gives the leader. When one process fails or dies, the others are ended."""
    with tempfile.TemporaryDirectory(prefix="lowmem-ranks-") as name:
        folder, level = Path(name), logging.getLogger("lowmem").getEffectiveLevel()
        ranks: Any = start_processes(_rank, (work, count, folder, level), count, join=False, start_method="spawn")
        try:
            while not ranks.join():
                pass
        except ProcessException as error:
            raise LowmemError(_first_cause(sorted(folder.glob("fault*")), error)) from error
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return pickle.loads((folder / "result").read_bytes())


def _first_cause(faults: Sequence[Path], error: ProcessException) -> str:
    if faults:
        return faults[0].read_text(encoding="utf-8")
    return f"One of the training processes has died. Train again to resume. {str(error).strip()}"


def _rank(rank: int, work: Callable[[ProcessGroup], Any], count: int, folder: Path, level: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if sys.platform == "linux":  # nothing outside this machine has any business with these sockets
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    logging.basicConfig(format=f"[rank {rank}] %(message)s")
    logging.getLogger("lowmem").setLevel(max(level, logging.WARNING) if rank else level)
    with joined_group(f"file://{'/' * (sys.platform == 'win32')}{(folder / 'meeting').as_posix()}") as group:
        try:
            result = work(group)
        except (LowmemError, OSError) as error:
            if not isinstance(error, LostRankError):
                (folder / f"fault{rank}").write_text(str(error), encoding="utf-8", errors="replace")
            raise
    if group.is_leader:
        (folder / "result").write_bytes(pickle.dumps(result))
