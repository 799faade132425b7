"""Count the live tensors of a real or a simulated GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowmem.devices.gpu import Gpu
from lowmem.memory.tensor_counter import LiveBytes, TensorCounter


@contextmanager
def counting(gpu: Gpu) -> Iterator[TensorCounter]:
    if gpu.device.type == "cuda":
        with LiveBytes("cuda") as live:
            yield live.counter
    else:
        gpu.reset_peaks()
        yield getattr(torch, gpu.device.type).counter
