import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference
from scipy.stats import entropy

import lowmem
from benchmarks.counting import counting
from lowmem.inference.uncertainty import uncertainty
from lowmem.networks.mc_dropout import MCDropout
from tests.support.helpers import TINY_NETWORK, make_model, publish_random_weights, whole_volume_input

MANY = [f"l{n}" for n in range(12)]  # more than the head has inputs


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("labels", ["a,b,c", MANY])
def test_the_score_is_the_mean_entropy_of_the_votes_over_the_whole_volume(tmp_path, scan, labels):
    model = make_model(tmp_path, network=TINY_NETWORK, labels=labels, spacing=1.3)
    network, settings = publish_random_weights(model), model.configured
    dropout = MCDropout(network, 4, settings.seed)

    def of_window(window):
        counts = 0
        for dropout.chosen in range(4):
            counts += np.eye(settings.classes)[network(window)[0].argmax(0).numpy()]
        return torch.from_numpy(entropy(counts, axis=-1)).float()[None, None]

    image = whole_volume_input(scan, settings).as_tensor()[None]
    expected = sliding_window_inference(image, 16, 1, of_window, 0.0, padding_mode="replicate").mean().item()
    state = torch.get_rng_state()
    assert expected > 0.1
    assert uncertainty(scan, model, 4) == pytest.approx(expected, rel=1e-3)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("all_in_gpu", [False, True])
def test_a_gpu_gives_the_same_score_and_is_left_empty(tmp_path, scan, gpu, all_in_gpu):
    settings = {"network": TINY_NETWORK, "labels": MANY, "spacing": 2}
    publish_random_weights(on_cpu := make_model(tmp_path, **settings))
    with counting(gpu) as counter:
        score = uncertainty(scan, make_model(tmp_path, **settings, device="cuda", all_in_gpu=all_in_gpu), 3)
    assert (counter.peak_bytes > 0, counter.live_bytes) == (True, 0)
    assert score == pytest.approx(uncertainty(scan, on_cpu, 3), rel=1e-3)


def test_a_network_with_nothing_to_drop_out_is_refused(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path))
    with pytest.raises(lowmem.LowmemError, match="no inner 3D convolutions"):
        uncertainty(scan, model, 3)


def test_a_model_that_crops_is_refused(tmp_path, scan):
    publish_random_weights(model := make_model(tmp_path, network=TINY_NETWORK, clicks="object"))
    with pytest.raises(lowmem.LowmemError, match="crops around clicks"):
        uncertainty(scan, model, 3)
