"""No scan mixes two volumes of a series, and none is shorter than its series without a note or an error."""

import numpy as np
import pytest
from pydicom import uid

from lowmem import LowmemError
from lowmem.cache.store import Cache
from lowmem.volumes.files import open_volume
from lowmem.volumes.search import find_scans, scans_at
from tests.support.dicom_forms import VOXELS, as_enhanced, clean, cut, edit_all, moved
from tests.volumes.helpers import voxels_of


def flat(folder, name, value, heights, numbers, **tags):
    """Write slices of one series that hold only `value`."""
    own = clean(folder.parent / "new" / "ct", voxels=np.full((4, 5, len(heights)), value))
    places = {
        "ImagePositionPatient": lambda k: [3, 4, f"{heights[k]:.3f}"],
        "InstanceNumber": list(numbers).__getitem__,
    }
    edit_all(own, SOPInstanceUID=lambda _: uid.generate_uid(), **places | {"SliceThickness": 5} | tags)
    folder.mkdir(exist_ok=True)
    return [path.rename(folder / f"{name}{k}") for k, path in enumerate(own)]


def outcomes(scans):
    """Return for each scan the values of its slices and whether it has a note, or None if it is refused."""
    found = []
    for scan in scans:
        try:
            found.append((voxels_of(scan.path)[0, 0].tolist(), bool(open_volume(scan.path).notes)))
        except LowmemError:
            found.append(None)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_no_scan_mixes_two_passes_or_is_shorter_than_its_own(tmp_path, seed):
    random, heights = np.random.default_rng(seed), 5.0 * np.arange(8)
    start, count = random.integers(0, 3), random.choice([5, 8])
    second = 5 * start + heights[:count] + random.choice([0, 0, 0.01, 1, 2.5])
    numbers = (np.arange(count) + random.choice([0, 8]))[:: random.choice([1, -1])].tolist()
    tag = random.choice(["AcquisitionNumber", "AcquisitionTime", "EchoNumbers", "nothing"])
    is_told = tag != "nothing" or numbers == list(range(8, 8 + count))
    second = second if is_told else np.floor(second / 5) * 5
    for name, value, *where in [("A", 100, heights, range(8)), ("B", 200, second, numbers)]:
        flat(tmp_path / "ct", name, value, *where, **{tag: f"1{value}00"} if tag != "nothing" else {})
    found = [each and each[0] for each in outcomes(find_scans(tmp_path / "ct").scans)]
    assert sorted(found) == [[100] * 8, [200] * count] or (found == [None] and not is_told)


def test_interleaved_packages_are_one_volume(tmp_path):
    for n in range(2):
        flat(tmp_path / "mr", f"P{n}", n, 10 * np.arange(4) + 5 * n, range(4 * n, 4 * n + 4), AcquisitionNumber=n)
    assert outcomes(find_scans(tmp_path / "mr").scans) == [([0, 1] * 4, False)]


def test_acquisitions_that_share_a_slice_are_joined_and_those_that_overlap_say_so(tmp_path):
    for folder, start in [("meet", 15), ("overlap", 10)]:
        for n in range(2):
            flat(tmp_path / folder, f"P{n}", n, 5 * np.arange(4) + start * n, range(4), AcquisitionNumber=n)
    assert outcomes(find_scans(tmp_path / "meet").scans) == [([0] * 4 + [1] * 3, True)]
    assert outcomes(find_scans(tmp_path / "overlap").scans) == [([0] * 4, True), ([1] * 4, True)]


def test_studies_without_a_series_uid_stay_apart(tmp_path):
    for n in range(2):
        tags = {"SeriesInstanceUID": None, "PatientID": None, "StudyInstanceUID": f"1.{n}"}
        flat(tmp_path / "ct", f"P{n}", n, 5 * np.arange(4) + 20 * n, range(4), **tags)
    assert sorted(outcomes(find_scans(tmp_path / "ct").scans)) == [([0] * 4, False), ([1] * 4, False)]


def test_a_multi_frame_file_gives_its_own_volumes_whatever_lies_beside_it(tmp_path):
    for name, value in [("pre.dcm", 100), ("post.dcm", 200)]:
        phases = [
            flat(tmp_path / "mr", f"P{n}", value + n, [0, 5, 10], range(3), TemporalPositionIdentifier=n)
            for n in range(2)
        ]
        as_enhanced([*phases[0], *phases[1]], tmp_path / "mr" / name)
    scans = scans_at(tmp_path / "mr" / "post.dcm")
    assert outcomes(scans) == [([200] * 3, False), ([201] * 3, False)]
    assert [Cache().scan(scan.path).ranges[0][0] for scan in scans] == [200, 201]


@pytest.mark.parametrize("form", ["beside another series", "in a folder of its own", "in base 36", "without positions"])
def test_damaged_slices_elsewhere_are_named_too(tmp_path, form):
    *paths, last = flat(tmp_path / "cd", "I0", 7, 5 * np.arange(5), range(5))
    if form == "beside another series":
        cut(last, -4)
        moved([*paths, last], lambda k: f"D{k // 4}")
        clean(tmp_path / "cd" / "D1")
    elif form == "without positions":
        last = edit_all([paths[-1], last], ImagePositionPatient=None)[0]
    else:
        cut(last, 0)
        last = last.rename(last.with_name("IZ0")) if "36" in form else moved([*paths, last], str) or last
    messages = []
    for scan in find_scans(tmp_path / "cd").scans:
        try:
            assert open_volume(scan.path).geometry.shape == VOXELS.shape
        except LowmemError as error:
            messages.append(str(error))
    assert last.name in messages[0]


@pytest.mark.parametrize(
    ("heights", "numbers"),
    [
        ([0, 5, 10, 15, 150, 350, 355, 360, 365], range(9)),
        ([0, 2.5, 5, 7.5, 15, 20, 25, 30], [1, 2, 3, 4, 6, 7, 8, 9]),
    ],
    ids=["two holes that meet", "where the slices get thicker"],
)
def test_holes_that_could_pass_for_thicker_slices(tmp_path, heights, numbers):
    flat(tmp_path / "ct", "I", 7, heights, numbers)
    with pytest.raises(LowmemError, match="missing: I3 and I4"):
        open_volume(tmp_path / "ct")
