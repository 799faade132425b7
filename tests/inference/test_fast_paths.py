"""Each faster way against the plain one."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from monai.networks.nets import SegResNet

import lowmem
from lowmem.data.cached_cases import cache_cases
from lowmem.networks.channels_last import with_channels_last
from lowmem.utils.prefetch import read_ahead
from tests.support.helpers import quick_model


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 1, 64, 64, 48), (3, 1, 16, 8, 24)])
def test_channels_last_gives_the_logits_of_a_segresnet_also_on_flat_air(shape):
    generator, network = torch.Generator().manual_seed(0), SegResNet(init_filters=16, out_channels=4).eval()
    for norm in (each for each in network.modules() if isinstance(each, torch.nn.GroupNorm)):
        norm.weight.uniform_(0.5, 2, generator=generator)
        norm.bias.normal_(generator=generator)
    windows = torch.randn(shape, generator=generator)
    windows[:, :, 4:] = -1
    layouts = []
    network.conv_final[-1].register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].stride(1) == 1))
    torch.testing.assert_close(with_channels_last(network)(windows), network(windows), atol=1e-4, rtol=1e-4)
    assert layouts == [True, False]


def test_cases_of_one_name_stay_apart_when_they_are_known(tmp_path, studies):
    settings = quick_model(tmp_path).training_settings()
    cases = [replace(case, name=name) for case, name in zip(lowmem.find_cases(studies), "aabc", strict=True)]
    again, _ = cache_cases(cases, settings, known=cache_cases(cases, settings)[0])
    assert [each.image.scan.source for each in again] == [case.scan for case in cases]


def test_reading_ahead_keeps_the_order_passes_errors_on_and_leaves_no_thread():
    def failing():
        yield from (None, 0, 1)
        raise EOFError

    threads, endless = set(threading.enumerate()), iter(range(99))
    with closing(read_ahead(failing())) as items:
        assert [next(items) for _ in range(3)] == [None, 0, 1]
        with pytest.raises(EOFError):
            next(items)
    with closing(read_ahead(endless)) as items:
        assert next(items) == 0
    assert next(endless) == 2
    assert set(threading.enumerate()) <= threads
