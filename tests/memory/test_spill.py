import numpy as np
import pytest
import torch

from benchmarks.counting import counting
from lowmem.memory.spill import SpillBuffer


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_spill_buffer_gives_back_what_it_was_given_within_limits_that_shrink(tmp_path, gpu, seed):
    random, kept = np.random.default_rng(seed), {}
    limits = random.choice([0, 3000, 10**5], 2)
    with counting(gpu) as counter, SpillBuffer(int(limits[0]), tmp_path, int(limits[1])) as spill:
        for _ in range(80):
            key, action = int(random.integers(8)), random.random()
            if action < 0.6:
                shape = (int(random.integers(1, 4)), 128)
                kept[key] = (
                    torch.from_numpy(random.integers(99, size=shape)).to([torch.float32, torch.int64][key % 2]).T
                )
                spill.put(key, kept[key].to(gpu.device) if random.random() < 0.5 else kept[key])
            elif action < 0.9:
                kept.pop(key, None)
                spill.drop(key)
            else:
                limits //= 2
                spill.restrict(*limits.tolist())
            assert counter.live_bytes <= limits[1]
            assert all(torch.equal(spill.get(key).cpu(), tensor) for key, tensor in kept.items())
    assert (counter.live_bytes, list(tmp_path.iterdir())) == (0, [])
