"""Data sets as they are published: nnU-Net's, the Decathlon's, and a folder for each case."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import lowmem
from lowmem import LowmemError
from lowmem.autoconfig.fingerprint import Fingerprint
from lowmem.cli import main
from lowmem.data.cases import dataset_notes
from lowmem.data.dataset_info import read_dataset_info
from lowmem.reporting.stats import read_stats
from lowmem.training.fit import TrainingRun
from lowmem.volumes.files import open_volume, write_volume
from sample_data.dicom import write_series
from tests.data.datasets import GRID, TRUTH, cached, nnunet, save
from tests.support import balls
from tests.support.helpers import CONVOLUTION, make_model, quick_model, write_dicom_seg

BRIEF = ["--set", "max_epochs=2", "--set", "steps_per_epoch=1", "--set", "max_minutes=1", "--set", "device=cpu"]


def decathlon(labels, scan=None):
    save("task/imagesTr/one_0001.nii.gz", balls.scanned(*GRID) if scan is None else scan)
    save("task/labelsTr/one_0001.nii.gz", TRUTH)
    for folder in ("imagesTr", "labelsTr"):
        Path("task", folder, "._one_0001.nii.gz").write_bytes(b"from macOS")
    Path("task/dataset.json").write_text(json.dumps({"modality": {"0": "MRI"}, "labels": dict(enumerate(labels))}))
    return Path("task")


def case_folder(name, scan="ct.nii.gz", seed=0):
    if scan:
        save(f"cases/{name}/{scan}", balls.scanned(*GRID, seed))
    masks = {"liver": np.isin(TRUTH, (1, 3)), "spleen": TRUTH == 2, "lesion": TRUTH == 3, "brain": TRUTH == 9}
    for structure, mask in masks.items():
        save(f"cases/{name}/segmentations/{structure}.nii.gz", mask.astype(np.uint8))
    return Path("cases", name)


def classes(case):
    return case.to_classes(case.label.read(tuple(map(range, case.label.geometry.shape))))


def assert_all_right(found, names, expected=TRUTH):
    cases, skipped = found
    assert ([case.name for case in cases], skipped) == (names, {})
    for case in cases:
        np.testing.assert_array_equal(classes(case), expected)


@pytest.mark.slow
def test_a_new_name_trains_on_an_nnunet_data_set_resumes_and_runs(capsys, monkeypatch):
    truth = np.array([0, 1, 2, 7], np.uint8)[TRUTH]
    truth[:, :, :4] = 8
    raw = nnunet(channels=("T1", "T2"), labels={"background": 0, "lesion": 7, "liver": 1, "spleen": 2, "ignore": 8})
    for name in "abc":
        save(raw / "labelsTr" / f"{name}.nii.gz", truth)
    before = {path: path.read_bytes() for path in raw.rglob("*.*")}
    command, save_state = ["train", "raw", "--model", "organs", *BRIEF, "--set", "val_interval=1"], TrainingRun._save

    def interrupt_once_published(run):
        save_state(run)
        if Path("model/organs.pt").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingRun, "_save", interrupt_once_published)
        assert main(command) == 130
    assert main(command) == 0
    model = lowmem.load_model("organs")
    settings, stats = model.run_settings(), read_stats(model)
    assert list(settings.labels.items()) == [("liver", 1), ("spleen", 2), ("lesion", 7)]
    assert (settings.channels, settings.network["_target_"], settings.spacing) == (2, "DynUNet", (2, 2, 2))
    assert (stats["resumed_at"], stats["skipped"], stats["warnings"]) == (1, {}, [])
    capsys.readouterr()
    assert main(["evaluate", "raw", "--model", "organs", "--json", "--set", "device=cpu"]) == 0
    assert list(json.loads(capsys.readouterr().out)["by_label"]) == ["liver", "spleen", "lesion"]
    assert {path: path.read_bytes() for path in raw.rglob("*.*")} == before


def test_a_model_file_without_labels_takes_those_of_the_structure_files():
    case_folder("s1")
    Path("m.yaml").write_text(json.dumps({"network": CONVOLUTION, "roi_size": 16}))
    assert main(["train", "cases", "--model", "m.yaml", *BRIEF]) == 0
    assert list(lowmem.load_model("m.yaml").run_settings().labels) == ["brain", "lesion", "liver", "spleen"]


def test_the_channels_of_a_case_are_its_files_in_order_and_all_must_be_there(caplog):
    raw = nnunet(names=["a", "b", "c", "a_0005"], channels=("T1", "T2"))
    (raw / "imagesTr" / "b_0001.nii.gz").unlink()
    shutil.copy(raw / "imagesTr" / "c_0000.nii.gz", raw / "imagesTr" / "c_0002.nii.gz")
    shutil.copy(raw / "imagesTr" / "c_0000.nii.gz", raw / "imagesTr" / "lonely_0000.nii.gz")
    shutil.copy(raw / "labelsTr" / "a.nii.gz", raw / "labelsTr" / "orphan.nii.gz")
    cases, skipped = cached(raw, network=CONVOLUTION | {"in_channels": 2})
    assert [case.name for case in cases] == ["a", "a_0005"]
    for number in (0, 1):
        voxels = cases[0].image.scan.read(tuple(map(range, GRID[0])), number)
        np.testing.assert_array_equal(voxels, balls.scanned(*GRID) + 1000 * number)
    assert "lacks b_0001.nii.gz" in skipped["b"]
    assert "c_0002.nii.gz is past the 2 channel(s)" in skipped["c"]
    assert f"without a label: {raw / 'imagesTr' / 'lonely_0000.nii.gz'}." in caplog.text
    assert "orphan.nii.gz is left out" in caplog.text


def test_a_case_that_is_named_like_a_channel_of_another_gets_its_own_scan():
    raw = nnunet(names=["a", "a_0000"])
    assert [case.scan.name for case in lowmem.find_cases(raw)] == ["a_0000.nii.gz", "a_0000_0000.nii.gz"]
    (raw / "imagesTr" / "a_0000_0000.nii.gz").rename(raw / "imagesTr" / "a.nii.gz")
    assert [case.scan.name for case in lowmem.find_cases(raw)] == ["a.nii.gz", "a_0000.nii.gz"]


def test_two_values_of_one_name_are_one_structure():
    task = decathlon(["background", "liver", "spleen", "liver"])
    assert_all_right(cached(task, "liver,spleen"), ["one_0001"], np.array([0, 1, 2, 1])[TRUTH])


def test_the_file_ending_decides_between_files_of_one_name_and_a_test_set_can_be_named():
    raw = nnunet(names="a")
    save(raw / "imagesTr" / "a_0000.nii", TRUTH * 0)
    save(raw / "labelsTr" / "a.nii", TRUTH * 0)
    assert_all_right(cached(raw), ["a"])
    assert lowmem.find_cases(raw)[0].scan == raw / "imagesTr" / "a_0000.nii.gz"
    for kind in ("images", "labels"):
        (raw / f"{kind}Tr").rename(raw / f"{kind}Ts")
    assert_all_right(cached(raw / "imagesTs"), ["a"])


@pytest.mark.parametrize(
    ("labels", "expected", "said"),
    [
        ("Liver,spleen,cancer", [1, 2, 3], ""),
        ("spleen,liver,cancer", [2, 1, 3], "liver is 1, not 2, spleen is 2, not 1 as in the model"),
        ("cancer:1,liver:2", [2, 0, 1], "no label: spleen."),
        ("spleen,heart", [0, 1, 0], "no label: liver, cancer."),
        ("liver,spleen,tumour", [1, 2, 3], "takes cancer (3) as tumour."),
        ("x:2,y:1,z:3", [2, 1, 3], "takes liver (1) as y, spleen (2) as x, cancer (3) as z."),
    ],
)
def test_labels_go_by_name_and_by_value_only_with_a_warning(labels, expected, said):
    task = decathlon(["background", "liver", "spleen", "cancer"])
    assert_all_right(found := cached(task, labels), ["one_0001"], np.array([0, *expected])[TRUTH])
    cases = lowmem.find_cases(task)
    notes = " ".join(dataset_notes(cases, make_model(Path.cwd(), labels=labels).configured.labels))
    assert (said in notes, bool(notes), found[0][0].notes, cases[0].folder_notes) == (True, bool(said), (), ())


@pytest.mark.parametrize(
    ("name", "labels", "expected", "is_said"),
    [
        ("spleen", "liver", 0, False),
        ("spleen", "liver,milz", 2, False),
        ("Segment_1", "liver", 1, False),
        ("kidney", "liver", 1, True),
    ],
)
def test_a_label_files_own_names_count_if_the_data_set_has_them(name, labels, expected, is_said):
    path, mask = nnunet(names="a") / "labelsTr" / "a.nii.gz", (TRUTH == 2).astype(np.uint8)
    write_volume(path.with_name("a.seg.nrrd"), open_volume(path).geometry, np.uint8, [mask], segments={name: 1})
    path.unlink()
    assert_all_right(found := cached("raw", labels), ["a"], expected * mask)
    assert ("(kidney: 1)" in "".join(found[0][0].notes)) == is_said


def test_another_part_of_a_data_set_is_named_and_keeps_its_names_behind_links(caplog):
    caplog.set_level("INFO", "lowmem")
    raw, store = nnunet(names="a"), nnunet("store", names="v", labels={"spleen": 1, "liver": 2, "lesion": 3})
    for kind in ("images", "labels"):
        (raw / f"{kind}Va").symlink_to((store / f"{kind}Tr").absolute(), target_is_directory=True)
    assert_all_right(cached(raw), ["a"])
    assert "imagesVa is another part of the data set, and is not used. Name that folder" in caplog.text
    assert_all_right(cached(raw / "imagesVa"), ["v"])


def test_a_decathlon_scan_has_its_channels_in_one_file_and_train_repeats_the_warning(tmp_path):
    task = decathlon(["background", "a", "b", "c"], np.stack([balls.scanned(*GRID, seed) for seed in (0, 1)], -1))
    model = quick_model(tmp_path, labels="a,b,other", max_epochs=1)
    assert "takes c (3) as other" in " ".join(lowmem.train(model, lowmem.find_cases(task)).notes)
    assert model.run_settings().channels == 2


@pytest.mark.parametrize(("channel", "shift", "has_window"), [("CT", 500, True), ("T2", -500, False)])
def test_dataset_json_says_whether_scans_are_ct(channel, shift, has_window):
    raw = nnunet(names="a", channels=[channel])
    save(raw / "imagesTr" / "a_0000.nii.gz", balls.scanned(*GRID) + np.int16(shift))
    settings = make_model(Path.cwd(), labels="liver,spleen,lesion").configured
    assert isinstance(Fingerprint.from_cases(cached(raw)[0], settings).intensity, tuple) == has_window


def test_dicom_says_whether_scans_are_ct():
    write_series(case_folder("s1", None) / "ct", balls.scanned(*GRID) + 500, GRID[1])
    settings = make_model(Path.cwd(), labels="liver,spleen,lesion").configured
    assert isinstance(Fingerprint.from_cases(cached("cases")[0], settings).intensity, tuple)


def test_regions_are_refused_under_a_softmax_with_advice_that_works(tmp_path):
    raw = nnunet(names="a", labels={"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]})
    with pytest.raises(LowmemError, match=r"dataset\.json has region-based labels \(whole, core\).*activation=sigmoid"):
        lowmem.train(quick_model(tmp_path, labels="whole,core,enhancing"), lowmem.find_cases(raw))
    assert_all_right(cached(raw, "edema:1,necrosis:2,enhancing:3"), ["a"])


FAULTY_LABELS = ['{"liver": 1.5}', '{"a": 1, "b": 1}', '{"a": 1, "a": 2}', '{"1": "a", "1": "b"}']


@pytest.mark.parametrize("text", ["{", "[]", "[" * 10**5, *(f'{{"labels": {each}}}' for each in FAULTY_LABELS)])
def test_a_faulty_dataset_json_stops_only_a_data_set_that_depends_on_it(text):
    raw, task = nnunet(names="a"), decathlon([])
    for folder in (raw, task):
        (folder / "dataset.json").write_text(text)
    with pytest.raises(LowmemError, match=r"dataset\.json"):
        lowmem.find_cases(raw)
    assert_all_right(cached(task), ["one_0001"])
    assert "dataset.json" in lowmem.find_cases(task)[0].folder_notes[0]


@pytest.mark.parametrize("seed", range(20))
def test_dataset_json_means_the_same_however_it_is_written(seed):
    random = np.random.default_rng(seed)
    *values, ignore = (random.permutation(300)[: random.integers(2, 9)] + 1).tolist()
    names = {value: str(random.choice(["Läsion ", "rib_", "1"])) + str(value) for value in values}
    pairs = list((names | {0: "background", ignore: "ignore"}).items())
    pairs, spell = [pairs[n] for n in random.permutation(len(pairs))], [int, str, float, lambda v: [v]][seed // 2 % 4]
    labels = dict(pairs) if seed % 2 else {name: spell(value) for value, name in pairs}
    encoding = random.choice(["utf-8", "utf-8-sig", "utf-16"])
    Path("dataset.json").write_text(json.dumps({"labels": labels}, ensure_ascii=False), encoding)
    info = read_dataset_info(Path("dataset.json"))
    assert (list(info.names.items()), info.ignore) == (sorted(names.items()), ignore)


def test_channels_go_by_their_numbers_and_a_faulty_label_is_named():
    Path("dataset.json").write_text('{"channel_names": {"1": "ADC", "note": "checked", "0": "T2"}}')
    assert read_dataset_info(Path("dataset.json")).channels == ("T2", "ADC")
    Path("dataset.json").write_text('{"labels": {"liver": 1, "spleen": null}}')
    with pytest.raises(LowmemError, match="'spleen' cannot be None"):
        read_dataset_info(Path("dataset.json"))


def test_pictures_are_refused_by_their_file_ending():
    for folder in ("imagesTr", "labelsTr"):
        Path("raw", folder).mkdir(parents=True)
        Path("raw", folder, "a.png").write_bytes(b"\x89PNG")
    Path("raw/dataset.json").write_text('{"file_ending": ".png"}')
    with pytest.raises(LowmemError, match=r"file_ending \.png"):
        lowmem.find_cases("raw")


def test_a_folder_for_each_case_with_any_scan(caplog):
    save(case_folder("s1") / "combined_labels.nii.gz", TRUTH)
    case_folder("s2", "T1 post.nii")
    write_series(case_folder("s3", None) / "DICOM" / "3", balls.scanned(*GRID), GRID[1])
    write_series(case_folder("s4", None), balls.scanned(*GRID), GRID[1])
    case_folder("no scan", None)
    save(case_folder("labels only", None) / "combined_labels.nii.gz", TRUTH)
    save("cases/no label/ct.nii.gz", balls.scanned(*GRID))
    assert_all_right(cached("cases"), ["s1", "s2", "s3", "s4"])
    for left_out in ("no scan is left out", "labels only is left out", "no label", "combined_labels.nii.gz"):
        assert left_out in caplog.text
    save(case_folder("two", "t1.nii") / "t2.nii", balls.scanned(*GRID))
    assert "several scans: t1.nii, t2.nii" in cached("cases")[1]["two"]


def test_only_the_structures_that_the_model_wants_are_read():
    (case_folder("s1") / "segmentations" / "rib.nii.gz").write_bytes(b"damaged")
    (case_folder("s2") / "segmentations" / "brain.nii.gz").unlink()
    assert_all_right(found := cached("cases", "brain,Spleen"), ["s1", "s2"], 2 * (TRUTH == 2))
    assert found[0][0].notes == ()
    assert "has no file for brain" in found[0][1].notes[0]
    assert_all_right(cached("cases/s1", "brain"), ["s1"], 0 * TRUTH)
    with pytest.raises(LowmemError, match=r"none of the model's labels \(heart\).* lesion, liver"):
        cached("cases", "heart")


@pytest.mark.slow
@pytest.mark.parametrize(("scans", "labels"), [(".", "labels/final"), ("images", "labels")])
def test_scans_and_labels_of_every_kind_meet(scans, labels, caplog):
    scans, labels, voxels = Path("set", scans), Path("set", labels), balls.scanned(*GRID)
    slices = write_series(scans / "cd" / "DICOM" / "1", voxels, GRID[1])
    write_dicom_seg(labels / "cd.dcm", slices, {"lesion": TRUTH == 3, "Liver": TRUTH == 1, "spleen": TRUTH == 2})
    sitk.WriteImage(sitk.ReadImage(str(save(scans / "unlabelled.nii", voxels))), str(scans / "pair.hdr"))
    save(scans / "lower.nii.gz", voxels).rename(scans / "Mu\u0308ller.NII.GZ")
    for name in ("pair.nii", "Müller.nii.gz"):
        save(labels / name, TRUTH)
    (labels / "pair.stl").write_text("solid")
    write_series(scans, voxels, GRID[1], seed=1)  # loose slices, without a label
    save(scans / "parts.nii", voxels)
    (case_folder("parts") / "segmentations").rename(labels / "parts")
    assert_all_right(cached("set"), ["Müller", "cd", "pair", "parts"])
    assert "pair.stl" in caplog.text
    assert ("unlabelled.nii" in caplog.text) == (scans.name == "images")


def test_a_folder_without_cases_says_what_it_did_find():
    save("set/images/a.nii", TRUTH)
    save("set/labels/a_seg.nii", TRUTH)
    with pytest.raises(LowmemError, match=r"no labelled scans.*a_seg\.nii is left out.*without a label: .*a\.nii"):
        lowmem.find_cases("set")
