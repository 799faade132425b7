"""The files of a killed process are told from those of a living one."""

import os

import psutil

from lowmem.utils.process_ids import is_abandoned, this_process


def test_a_file_is_abandoned_when_its_process_is_gone_even_if_its_number_is_not(tmp_path):
    (path := tmp_path / "lease").touch()
    elsewhere = "0p1"
    assert not is_abandoned(path, this_process())
    assert not is_abandoned(path, elsewhere)
    for age_days, owner in [(1, this_process()), (8, elsewhere)]:
        os.utime(path, (0, psutil.Process().create_time() - age_days * 24 * 3600))
        assert is_abandoned(path, owner)
        assert is_abandoned(path, elsewhere) == (age_days > 7)
