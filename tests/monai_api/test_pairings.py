"""What one public name returns, the others take."""

import json
import shutil
from dataclasses import replace
from types import MappingProxyType

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset

import lowmem
from lowmem.data.cached_cases import cache_cases
from lowmem.data.patches import PatchSampler, read_patch
from sample_data.dicom import write_series
from tests.support.helpers import ORGANS, affine_for, blobs, make_model, publish_random_weights, save_nifti

SHAPE = (14, 13, 12)


def stripes(*values):
    return np.resize(np.repeat(np.array(values, np.uint8), 2), SHAPE[0])[:, None, None] * np.ones(SHAPE, np.uint8)


def nnunet(folder, labels=None):
    """Write a data set with two channels, values that are not class numbers, and an ignore label."""
    for seed in range(2):
        for channel in range(2):
            save_nifti(folder / "imagesTr" / f"c{seed}_000{channel}.nii.gz", blobs(SHAPE, 2 * seed + channel))
        save_nifti(folder / "labelsTr" / f"c{seed}.nii.gz", stripes(0, 4, 7, 9))
    labels = labels or {"background": 0, "spleen": 4, "liver": 7, "ignore": 9}
    (folder / "dataset.json").write_text(json.dumps({"labels": labels, "channel_names": {"0": "T1", "1": "T2"}}))
    return lowmem.find_cases(folder)


def case_folders(folder):
    save_nifti(folder / "a" / "ct.nii.gz", blobs(SHAPE))
    save_nifti(folder / "a" / "segmentations" / "liver.nii.gz", stripes(1, 0, 0))
    save_nifti(folder / "a" / "segmentations" / "spleen.nii.gz", stripes(0, 1, 0))
    return lowmem.find_cases(folder)


def submitted(folder):
    """Write two cases whose Submits gave the same values other names."""
    for name in "ab":
        save_nifti(folder / f"{name}.nii.gz", blobs(SHAPE))
        save_nifti(folder / "labels" / "final" / f"{name}.nii.gz", stripes(0, 1, 2))
    first, second = lowmem.find_cases(folder)
    return [replace(first, names={1: "liver", 2: "spleen"}), replace(second, names={1: "spleen", 2: "liver"})]


def dicom(folder):
    write_series(folder / "a", blobs(SHAPE), affine_for("LPS"))
    save_nifti(folder / "labels" / "final" / "a.nii.gz", stripes(0, 1, 2), affine_for("LPS"))
    return lowmem.find_cases(folder)


@pytest.mark.parametrize(
    ("write", "channels", "values"),
    [(nnunet, 2, [0, 1, 2, 255]), (case_folders, 1, [0, 1, 2]), (submitted, 1, [0, 1, 2]), (dicom, 1, [0, 1, 2])],
)
def test_the_dataset_reads_cases_as_train_does(tmp_path, write, channels, values):
    cases = write(tmp_path / "data")
    model = make_model(tmp_path, labels="liver,spleen", roi_size=32, spacing=1.1, **{"network.in_channels": channels})
    settings = model.training_settings()
    loader = lowmem.LoadCachedPatchd(
        settings.roi_size, settings.spacing, settings.intensity, settings.cache_dir, settings.labels
    )
    dataset = lowmem.CachedPatchDataset(cases, loader)
    for number, case in enumerate(cache_cases(cases, settings)[0]):
        loader.set_random_state(number)
        item = dataset[number]
        random = np.random.default_rng(np.random.RandomState(number).randint(2**31))
        image, label = read_patch(*PatchSampler([case], settings.roi_size).choose(random))
        assert (item["name"], len(image), label.unique().tolist()) == (case.name, channels, values)
        assert torch.equal(item["image"], image)
        assert torch.equal(item["label"], label)


def test_without_a_loader_a_data_sets_own_labels_and_ignore_label_count(tmp_path):
    for data in (nnunet(tmp_path / "data"), tmp_path / "data", iter(lowmem.find_cases(str(tmp_path / "data")))):
        dataset = lowmem.CachedPatchDataset(data)
        assert (len(dataset), dataset[0]["image"].shape) == (2, (2, 96, 96, 96))
        assert dataset[1]["label"].unique().tolist() == [0, 1, 2, 255]
    assert lowmem.CachedPatchDataset(case_folders(tmp_path / "folders"))[0]["label"].unique().tolist() == [0, 1, 2]


def test_cases_that_number_their_structures_apart_need_labels(tmp_path):
    with pytest.raises(lowmem.LowmemError, match=r"spleen is 1 in b, but liver is 1 in a\. Give the loader 'labels'"):
        lowmem.CachedPatchDataset(submitted(tmp_path / "studies"))
    joined = nnunet(tmp_path / "one") + nnunet(tmp_path / "two", {"liver": 4, "spleen": 7, "ignore": 9})
    with pytest.raises(lowmem.LowmemError, match="liver is 1 in c0, but spleen is 1 in c0"):
        lowmem.CachedPatchDataset(joined)
    assert len(lowmem.CachedPatchDataset(joined, lowmem.LoadCachedPatchd(8, labels=("liver", "spleen")))) == 4


def test_a_loader_notices_other_names_for_the_same_files(tmp_path):
    case, loader = submitted(tmp_path / "studies")[0], lowmem.LoadCachedPatchd(8, labels=["spleen", "liver"])
    assert loader(replace(case, names={1: "spleen", 2: "kidney"}))["label"].unique().tolist() == [0, 1]
    assert loader(replace(case, names={1: "liver", 2: "kidney"}))["label"].unique().tolist() == [0, 2]


def test_a_case_with_a_fault_and_a_transform_in_the_loaders_place_are_refused(tmp_path):
    nnunet(tmp_path / "data")
    shutil.move(tmp_path / "data" / "imagesTr" / "c1_0001.nii.gz", tmp_path)
    for loader in (None, lowmem.LoadCachedPatch(8), lowmem.LoadCachedPatchd(8, label_key=None)):
        with pytest.raises(lowmem.LowmemError, match="lacks c1_0001"):
            lowmem.CachedPatchDataset(tmp_path / "data", loader)
    with pytest.raises(TypeError, match="transform="):
        lowmem.CachedPatchDataset([], mt.Compose([mt.RandFlipd("image")]))


def test_cases_and_paths_go_into_the_transforms_and_monais_datasets(studies):
    cases = lowmem.find_cases(studies)
    keyed = mt.Compose([lowmem.LoadCachedPatchd(8, image_key="x", label_key="y"), mt.RandFlipd(["x", "y"])])
    for dataset in (Dataset(cases, keyed), CacheDataset(cases, keyed, progress=False)):
        assert (dataset[0].keys(), dataset[0]["y"].shape) == ({"name", "x", "y"}, (1, 8, 8, 8))
    assert lowmem.LoadCachedPatchd(8, label_key=None)(cases[0]).keys() == {"name", "image"}
    loader, forms = lowmem.LoadCachedPatch(8), [cases[0], cases[0].scan, str(cases[0].scan)]
    first, *others = (loader.set_random_state(0)(form) for form in forms)
    assert all(torch.equal(first, other) for other in others)
    assert [patch.shape for patch in lowmem.CachedPatchDataset(forms, loader)] == [(1, 8, 8, 8)] * 3


@pytest.mark.slow
def test_a_spawned_worker_reads_cases(tmp_path):
    loader = lowmem.LoadCachedPatchd(12, 1, cache_dir=tmp_path / "cache")
    dataset = lowmem.CachedPatchDataset(nnunet(tmp_path / "data"), loader)
    (batch,) = DataLoader(dataset, batch_size=2, num_workers=1, multiprocessing_context="spawn", timeout=300)
    assert (batch["name"], batch["image"].shape) == (["c0", "c1"], (2, 2, 12, 12, 12))
    assert batch["label"].unique().tolist() == [0, 1, 2, 255]


def test_settings_take_arrays_tuples_and_another_models_settings(tmp_path):
    plain = lowmem.LoadCachedPatchd([8, 8, 4], [1, 1, 2], [0, 9], labels={"a": 1, "b": 2}).settings
    for labels in ({"a": np.int64(1), "b": np.uint8(2)}, MappingProxyType(plain.labels), plain.labels.keys()):
        loader = lowmem.LoadCachedPatchd(np.array([8, 8, 4]), torch.tensor([1.0, 1, 2]), np.array([0, 9]), None, labels)
        assert loader.settings == plain
    settings = make_model(tmp_path, labels=("a", "b"), spacing=np.ones(3), intensity="1,99,percentiles").run_settings()
    for given in (settings, settings.model_dump(), settings.model_dump(mode="json")):
        assert lowmem.load_model("other", given, tmp_path).run_settings() == settings


@pytest.mark.slow
def test_the_results_of_train_and_segment_go_on(tmp_path, studies):
    model, cases = make_model(tmp_path, labels=ORGANS, max_epochs=1, steps_per_epoch=1), lowmem.find_cases(studies)
    publish_random_weights(model)
    training = lowmem.train(model, (case for case in cases))
    trained = lowmem.load_model(training.weights, {"device": torch.device("cpu")}, str(tmp_path))
    result = lowmem.segment(cases[0].scan, trained, "mask.nii.gz", roi=np.array([0, 28, 0, 28, 0, 20]))
    assert lowmem.evaluate(trained, iter([replace(cases[0], label=result.path)])).mean == 1
    loader = lowmem.LoadCachedPatchd(32, labels=result.labels)
    patch = loader({"image": cases[0].scan, "label": result.path})["label"]
    assert patch.unique().tolist() == np.unique(nib.load(result.path).dataobj).tolist()
