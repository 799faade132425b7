import pytest

from lowmem.selftest import checks
from lowmem.selftest.jobs import STOCK


@pytest.fixture(scope="module")
def tiny():
    """Shrink the selftest's networks and scans."""
    network = {"network": {"_target_": "SegResNet", "blocks_down": [1], "blocks_up": []}, "roi_size": 16}
    with pytest.MonkeyPatch.context() as patch:
        for model in (STOCK, checks.MASK_MODEL, checks.LEARNING_MODEL):
            for key, value in network.items():
                patch.setitem(model, key, value)
        patch.setitem(checks.LEARNING_MODEL, "steps_per_epoch", 8)
        patch.setitem(checks.LEARNING_MODEL, "learning_rate", 0.05)
        patch.setattr(checks, "MASK_SCAN", ((24, 20, 14), (1.4, 1.7, 2.5)))
        patch.setattr(checks, "MEMORY_SPACING_MM", 1.5)
        patch.setattr(checks, "TIMED_SHAPES", [(4096, 4096, 4096), (36, 24, 19), (24, 24, 19)])
        yield
