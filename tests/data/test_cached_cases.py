"""Cases that are cached already are found again."""

from dataclasses import replace

import lowmem
from lowmem.data.cached_cases import cache_cases
from tests.support.helpers import quick_model


def test_cases_of_one_name_stay_apart_when_they_are_known(tmp_path, studies):
    settings = quick_model(tmp_path).training_settings()
    cases = [replace(case, name=name) for case, name in zip(lowmem.find_cases(studies), "aabc", strict=True)]
    again, _ = cache_cases(cases, settings, known=cache_cases(cases, settings)[0])
    assert [each.image.scan.source for each in again] == [case.scan for case in cases]
