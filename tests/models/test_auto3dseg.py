"""An Auto3DSeg model gives the mask that MONAI's transforms give on the whole volume, in its program's order."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference

import lowmem
from benchmarks.bundle_configs import balance, seeded_network
from benchmarks.common import read_voxels
from lowmem.models.importers import auto3dseg
from tests.support.bundles import assert_same_mask, awkward_scans
from tests.support.helpers import save_nifti

NETWORK = {"_target_": "SegResNetDS", "init_filters": 4, "blocks_down": [1, 1, 1], "norm": "INSTANCE", "dsdepth": 2}
CSV = 'LabelValue,Name,Code\n3,"Tumour, enhancing",1\n2,Ödem,2\n1,liver,3\n'


def config_of(channels=1, **changes):
    return {
        "network": NETWORK | {"in_channels": channels, "out_channels": 3},
        "roi_size": [16, 16, 16],
        "normalize_mode": "range",
        "intensity_bounds": [np.float64(-40), np.float64(120)],
        "resample": True,
        "resample_resolution": [1.5, 1.5, 1.8],
        "extra_modalities": {},
        "modality": "ct",
    } | changes


def write_model(folder, config, network=None, labels=CSV):
    folder.mkdir(parents=True)
    state = (network or seeded_network(config_of()["network"])).state_dict()
    torch.save({"state_dict": state, "config": config, "epoch": 3}, folder / "model.pt")
    if labels:
        (folder / "labels.csv").write_text(labels, encoding="utf-8")
    return folder


def normalised(image, config):
    modes = [config["normalize_mode"]] * (len(image) - len(config["extra_modalities"]))
    steps = {
        "range": lambda x: torch.sigmoid(mt.ScaleIntensityRange(*config["intensity_bounds"], -1, 1)(x)),
        "mri": mt.NormalizeIntensity(nonzero=True),
        "meanstdtanh": lambda x: 3 * torch.tanh(mt.NormalizeIntensity(nonzero=True)(x) / 3),
    }
    result = image.clone()
    for channel, mode in enumerate([*modes, *config["extra_modalities"].values()]):
        result[channel] = steps[mode](image[channel].as_tensor().clone()).as_tensor()
    return result


def whole_volume_input(path, config, order):
    """The network's input, and the transform that brings a prediction back."""
    image = mt.LoadImage(ensure_channel_first=True)(path)
    steps = [mt.Orientation("RAS", labels=None)] * config.get("orientation_ras", False)
    if not config["extra_modalities"]:
        positive = (mt.Compose(steps)(image.clone()) > 0).as_tensor()
        steps.append(mt.CropForeground(lambda _: positive, margin=10, allow_smaller=True))
    if config["resample"] or order != "trained":
        pixdim = np.array(config["resample_resolution"])
        steps.append(mt.Spacing(pixdim, dtype=torch.float, min_pixdim=0.75 * pixdim, max_pixdim=1.25 * pixdim))
    spatial = mt.Compose(steps)
    image = spatial(normalised(image, config)) if order == "slicer" else normalised(spatial(image), config)
    return image, mt.Invert(spatial, nearest_interp=order != "trained")


@torch.no_grad()
def whole_volume_mask(path, config, network, order):
    image, invert = whole_volume_input(path, config, order)
    logits = sliding_window_inference(image.as_tensor()[None], config["roi_size"], 4, network, 0.625, "gaussian")[0]
    if order == "trained":
        return invert(MetaTensor(logits.softmax(0)).copy_meta_from(image)).argmax(0).numpy()
    decided = logits >= 0 if order == "brats" else logits.argmax(0, keepdim=True)
    restored = invert(MetaTensor(decided.float()).copy_meta_from(image)).numpy()
    return np.select(restored[::-1] > 0, [3, 1, 2]) if order == "brats" else restored[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "config"),
    [
        ("slicer", config_of()),
        ("slicer", config_of(normalize_mode="mri", orientation_ras=True)),
        ("slicer", config_of(2, extra_modalities={"image2": "mri"})),
        ("brats", config_of(4, normalize_mode="meanstdtanh", sigmoid=True, orientation_ras=True)),
        ("trained", config_of(orientation_ras=True)),
        ("trained", config_of(normalize_mode="mri", resample=False)),
    ],
)
def test_the_mask_is_that_of_the_whole_volume(tmp_path, order, config):
    scans, count = [], config["network"]["in_channels"]
    # BraTS normalises the non-zero voxels after resampling. Where an oblique axis keeps its spacing, rounding errors
    # decide whether the zeros at the border stay zeros, so that axis is resampled here.
    scale = (0.8, 1, 1) if order == "brats" else 1
    for number, channels in enumerate(zip(*(awkward_scans(scale, 10 * n)[:3] for n in range(count)), strict=True)):
        voxels = np.stack([abs(each) + 1 for each, _ in channels], axis=-1)
        voxels[:13] = 0 if order == "brats" else -30  # The crop's margin is 10.
        scans.append(save_nifti(tmp_path / f"{number}.nii.gz", voxels.squeeze(), channels[0][1]))
    network = seeded_network(config["network"])
    balance(network, whole_volume_input(scans[0], config, order)[0].as_tensor()[:, -12:, -12:, -12:])
    folder = write_model(tmp_path / f"{order}-v1.0.0", config, network, "" if order == "trained" else CSV)
    model = lowmem.load_model(folder / "model.pt", {"device": "cpu"})
    for scan in scans:
        found = read_voxels(lowmem.segment(scan, model, tmp_path / f"mask{scan.name}", declared_values=True).path)
        assert_same_mask(found, whole_volume_mask(scan, config, network, order), range(3 + (order == "brats")))


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    return tmp_path / ".MONAIAuto3DSeg" / "models"


def test_a_model_is_found_by_its_name_folder_checkpoint_or_zip(tmp_path, downloads):
    inner = write_model(downloads / "lungs-v2.0.1" / "lungs", config_of())
    assert auto3dseg.installed(tmp_path) == [inner.parent]
    zipped = shutil.make_archive(tmp_path / "lungs-v2.0.1", "zip", inner)
    for source in ("lungs-v2.0.1", inner.parent, inner, inner / "model.pt", zipped):
        model = lowmem.load_model(source)
        assert (model.name, model.configured.modality) == ("lungs-v2.0.1", "CT")
        assert model.run_settings().labels == {"liver": 1, "Ödem": 2}
    assert lowmem.load_model("lungs", {"labels": "lung"}).is_new_name


def test_a_trained_fold_has_the_class_names_of_its_config(tmp_path):
    write_model(tmp_path / "segresnet_0" / "model", config_of(sigmoid=True, class_names=["a", "acc_1", "c"]), labels="")
    (tmp_path / "segresnet_0" / "configs").mkdir()
    (tmp_path / "segresnet_0" / "configs" / "hyper_parameters.yaml").touch()
    model = lowmem.load_model(tmp_path / "segresnet_0")
    assert (model.name, model.run_settings().activation) == ("segresnet_0", "sigmoid")
    assert model.run_settings().labels == {"a": 1, "label_2": 2, "c": 3}


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("utf-8", ";"), ("utf-8", "\t")])
def test_labels_that_a_spreadsheet_has_saved_are_the_same(tmp_path, encoding, delimiter):
    folder = write_model(tmp_path / "m", config_of())
    (folder / "labels.csv").write_text(f"{CSV},,\n".replace(",", delimiter), encoding=encoding, newline="\r\n")
    assert lowmem.load_model(folder).configured.labels == {"liver": 1, "Ödem": 2}


def test_the_user_is_told_where_slicer_would_crop_otherwise(tmp_path):
    folder = write_model(tmp_path / "m", config_of(2, normalize_mode="mri", extra_modalities={"image2": "mri"}))
    assert "its mask can differ" in lowmem.load_model(folder).served().notes[0]


TOUCH = {"_target_": "builtins.open", "file": "touched", "mode": "w"}


@pytest.mark.parametrize(
    ("name", "changes", "labels", "message"),
    [
        ("m", {"network": TOUCH}, CSV, "its network builtins.open"),
        ("m", {"network": NETWORK | {"preprocess": TOUCH}}, CSV, "name other classes"),
        ("m", {"network": NETWORK | {"act": "$open('touched', 'w')"}}, CSV, "hold code"),
        ("m", {"custom_data_transforms": [{"transform": TOUCH}]}, "", "custom_data_transforms"),
        ("m", {"sliding_inferrer": TOUCH}, "", "its inferer is builtins.open"),
        ("m", {"normalize_mode": "histogram"}, CSV, "normalize_mode 'histogram'"),
        ("m", {"roi_size": None}, CSV, "config.roi_size"),
        ("m", {"roi_size": [10**6] * 3}, CSV, "roi_size cannot be"),
        ("m", {"sigmoid": True}, CSV, "3 sigmoid outputs"),
        ("m", {}, "Value,Name\n1,a", "needs the columns LabelValue"),
        ("whole-head-1mm-v1.0.1", {}, CSV, "num_components=2"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name_and_no_code_runs(tmp_path, name, changes, labels, message):
    with pytest.raises(lowmem.LowmemError, match=message):
        lowmem.load_model(write_model(tmp_path / name, config_of(**changes), labels=labels) / "model.pt")
    assert not Path("touched").exists()


def test_a_zip_is_refused_by_the_same_name_as_its_folder(tmp_path):
    zipped = shutil.make_archive(tmp_path / "whole-head-v1", "zip", write_model(tmp_path / "any", config_of()))
    with pytest.raises(lowmem.LowmemError, match="num_components=2"):
        lowmem.load_model(zipped)
