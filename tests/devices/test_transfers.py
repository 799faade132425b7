"""Copies are queued without a wait, and the simulated GPU notices what would be a race on a real one."""

import numpy as np
import pytest
import torch

from lowmem.devices import transfers
from lowmem.devices.gpu import driver
from lowmem.devices.transfers import Downloads, download, download_into, one_behind, upload
from tests.support.gpus import counting_waits
from tests.support.helpers import needs_simulated_gpu, simulated

WAITING = {
    "item": lambda values: values.sum().item(),
    "bool": lambda values: bool(values[0] > 0),
    "nonzero": torch.nonzero,
    "mask": lambda values: values[values > 1],
    "unique": torch.unique,
    "download": lambda values: values.cpu(),
    "upload": lambda values: torch.ones(3).to(values.device),
    "indices in RAM": lambda values: values[torch.tensor([0, 2])],
    "stream": lambda values: driver().current_stream(values.device).synchronize(),
}


@pytest.mark.parametrize("name", WAITING)
def test_what_makes_cuda_wait_is_counted(gpu, name):
    values = torch.arange(4.0, device=gpu.device)
    with counting_waits() as waits:
        values.index_select(0, values.argsort()).masked_fill_(values > 1, 0).amax()
        assert waits() == 0
        WAITING[name](values)
        assert waits() >= 1


def test_copies_in_both_directions_share_one_wait(gpu):
    sent, received, downloads = np.arange(12.0).reshape(3, 4), np.zeros((5, 4, 3)), Downloads()
    with counting_waits() as waits:
        with downloads.collecting():
            for place in received:
                download_into(place, upload(sent, gpu.device).T * 2)
                sent += 1
        assert waits() == 0 and not received.any()
        downloads.synchronize()
        assert waits() <= 1
    np.testing.assert_array_equal(received, [2 * (np.arange(12).reshape(3, 4).T + n) for n in range(5)])
    download_into(received[0], upload(sent, gpu.device).T)
    np.testing.assert_array_equal(received[0], sent.T)


@pytest.mark.parametrize("has_copy_stream", [False, True])
def test_a_batch_is_handed_on_once_the_next_is_begun(gpu, has_copy_stream):
    begun = []

    def batches():
        for number, size in enumerate([3, 3, 3, 1]):
            begun.append(number)
            yield torch.full((1, 50), float(number), device=gpu.device).expand(size, -1)

    with counting_waits() as waits:
        seen = [(each.tolist(), begun[-1]) for each in one_behind(batches(), gpu.device, has_copy_stream)]
        assert waits() <= 4
    assert seen == [([[0] * 50] * 3, 1), ([[1] * 50] * 3, 2), ([[2] * 50] * 3, 3), ([[3] * 50], 3)]


@needs_simulated_gpu
@pytest.mark.parametrize("direction", ["up", "down"])
def test_pinned_ram_is_bounded_however_much_is_copied(gpu, monkeypatch, direction):
    monkeypatch.setattr(transfers, "IN_FLIGHT_BYTES", 4096)
    downloads, sums = Downloads(), []
    with downloads.collecting():
        for number in range(30):
            if direction == "up":
                upload(torch.ones(250), gpu.device)
            else:
                download(torch.full((250,), float(number), device=gpu.device), lambda each: sums.append(each.sum()))
    downloads.synchronize()
    assert simulated.DRIVER.queues.pinned_peak_bytes == 4096
    assert sums == ([] if direction == "up" else [250 * number for number in range(30)])


@needs_simulated_gpu
def test_a_simulated_download_arrives_only_when_it_is_waited_for(gpu):
    first, second = (torch.ones(3, device=gpu.device).to("cpu", non_blocking=True) for _ in range(2))
    (event := driver().Event()).record(driver().current_stream())
    later = torch.ones(3, device=gpu.device).to("cpu", non_blocking=True)
    assert torch.cat([first, second]).isnan().all()
    event.synchronize()
    assert torch.cat([first, second]).tolist() == [1] * 6
    assert later.isnan().all()


@needs_simulated_gpu
def test_the_simulated_gpu_refuses_races(gpu):
    pinned, stream = torch.empty(3, pin_memory=True).fill_(1), driver().Stream()
    pinned.to(gpu.device, non_blocking=True)
    pinned += 1
    with pytest.raises(RuntimeError, match="changed while"):
        driver().synchronize()

    tensors = [torch.ones(3, device=gpu.device)]
    with driver().stream(stream), pytest.raises(RuntimeError, match="has not waited"):
        pinned.copy_(tensors[0], non_blocking=True)
    for spoil in (lambda: tensors[0].add_(1), tensors.clear):
        stream.wait_stream(driver().current_stream())
        with driver().stream(stream):
            pinned.copy_(tensors[0], non_blocking=True)
        spoil()
        with pytest.raises(RuntimeError, match="changed or freed"):
            driver().synchronize()
