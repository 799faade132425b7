"""A run is told of in its stats, its report, TensorBoard and MLflow."""

import base64
import html
import io
import json
import random
import re
import shutil
import socket
from contextlib import nullcontext
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lowmem
from lowmem.cache.store import Cache
from lowmem.reporting import stats
from lowmem.reporting.curves import DICE, Curves, charts_html, read_curves, write_curves
from lowmem.reporting.endings import ending_text
from lowmem.reporting.history import Epoch
from lowmem.reporting.overlays import Planes
from lowmem.reporting.reporter import Reporter
from lowmem.reporting.stats import current_report, read_stats, run_folder, start_record
from lowmem.reporting.tracking import TensorBoard
from lowmem.utils.colours import class_colour
from lowmem.volumes.geometry import slices, tiles
from sample_data.phantom import write_studies
from tests.support.gpus import spy
from tests.support.helpers import (
    ORGANS,
    blobs,
    quick_model,
    save_nifti,
)

NASTY = "</td><script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def legends(page):
    """Return each legend of a page, as its names with their colours."""
    entry = r'<li>.*?fill="(.*?)"/></svg>(.*?)(?: <span.*)?</li>'
    lists = re.findall(r'<ul class="legend">(.*?)</ul>', page, re.DOTALL)
    return [{html.unescape(name): colour for colour, name in re.findall(entry, each)} for each in lists]


@pytest.mark.slow
def test_the_report_is_whole_in_one_file_and_names_stay_text(tmp_path):
    write_studies(tmp_path / "studies", 6, 0, (28, 28, 20), (1.5, 1.5, 2.0), organs=3)
    cases = [replace(case, name=f'"><img src=x onerror=é{n}>') for n, case in enumerate(lowmem.find_cases("studies"))]
    model = quick_model(tmp_path, labels=[NASTY, "{{ 6 * 7 }}", "肾", "absent"], val_split=0.7, val_interval=1)
    result = lowmem.train(model, cases)
    page, split = Page(result.report), json.loads((model.run_dir / "split.json").read_text())
    scores = lowmem.evaluate(model, [case for case in cases if case.name in split["validation"]])

    assert read_stats(model)["report"] == str(result.report)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a", "iframe"}
    assert not [name for _, attributes in page.tags for name in attributes if name.startswith("on")]
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [Image.open(io.BytesIO(base64.b64decode(each.split(",")[1]))).format for each in sources] == ["PNG"] * 3
    assert [tag for tag, _ in page.tags].count("polyline") == 6
    for text in (
        NASTY,
        "{{ 6 * 7 }}",
        "肾",
        "in no held-out scan",
        "all its epochs",
        "Planned",
        f"Dice {scores.mean:.3f}",
    ):
        assert text in page.text
    worst = sorted(scores.by_case, key=lambda name: sum(scores.by_case[name].values()))[:3]
    assert [attributes["alt"] for tag, attributes in page.tags if tag == "img"] == [
        f"Three planes of {n}" for n in worst
    ]

    colours = {name: "rgb({},{},{})".format(*class_colour(n)) for n, name in enumerate(model.configured.labels, 1)}
    _, of_dice, _, *of_pictures = legends(result.report.read_text(encoding="utf-8"))
    assert of_dice == {name: colours[name] for name in scores.by_label} | {"mean of the labels": "currentColor"}
    for source, legend in zip(sources, of_pictures, strict=True):
        pixels = Image.open(io.BytesIO(base64.b64decode(source.split(",")[1]))).getcolors(2**24)
        outlines = {"rgb({},{},{})".format(*pixel) for _, pixel in pixels} & set(colours.values())
        assert set() < outlines <= set(legend.values())
        assert legend.items() <= colours.items()

    events = EventAccumulator(str(result.report.parent)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [3, 6]
    assert max(event.value for event in events.Scalars("held_out/mean_dice")) == pytest.approx(result.dice)
    assert len(events.Tags()["images"]) == 3
    assert events.Images("worst/1")[0].height > Image.open(io.BytesIO(base64.b64decode(sources[0][22:]))).height
    epochs = read_curves(run_folder(model, read_stats(model))).epochs
    assert [each.loss for each in epochs] == pytest.approx([event.value for event in events.Scalars("train/loss")])
    assert max(each.dice for each in epochs) == result.dice


@pytest.mark.slow
def test_the_report_gives_the_titles_of_cases_that_are_named_by_a_uid(tmp_path, studies):
    cases = lowmem.find_cases(studies)
    cases = [replace(case, name=f"1.2.{n}", title=f"Phantom <{n}>, CT") for n, case in enumerate(cases)]
    cases.append(replace(cases[0], name="1.2.10", title="Broken", fault="It cannot be downloaded."))
    cases[0] = replace(cases[0], folder_notes=("Look at 1.2.1, 1.2.10 and 1.2.11.",))
    page = Page(lowmem.train(model := quick_model(tmp_path), cases).report)
    (held_out,) = json.loads((model.run_dir / "split.json").read_text())["validation"]
    assert page.text.count(f"Phantom <{held_out[-1]}>, CT {held_out}") == 2
    assert "Skipped Broken 1.2.10: It cannot" in page.text
    assert "Look at Phantom <1>, CT (1.2.1), Broken (1.2.10) and 1.2.11." in page.text
    assert "Phantom" not in json.dumps(read_stats(model))  # anyone who reaches the server reads the stats


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "fault", "ending"),
    [
        ({"max_minutes": 1e-6}, None, "Finished: the time of 'max_minutes' was up."),
        ({"max_epochs": 9, "early_stop_patience": 1, "learning_rate": 1e-12}, None, "Finished early"),
        ({}, KeyboardInterrupt(), "Stopped before its end."),
        ({}, OSError(NASTY), f"Failed: {NASTY}"),
    ],
)
def test_the_report_and_the_stats_say_how_a_run_has_ended(tmp_path, studies, monkeypatch, settings, fault, ending):
    def end(*_):
        if fault:
            raise fault

    spy(monkeypatch, Reporter, "validation_ended", end)
    model = quick_model(tmp_path, val_interval=1, **settings)
    with pytest.raises(type(fault)) if fault else nullcontext():
        lowmem.train(model, lowmem.find_cases(studies))
    assert ending_text(read_stats(model)).startswith(ending)
    assert ending in Page(Path(read_stats(model)["report"])).text


@pytest.mark.slow
def test_the_report_of_a_killed_run_says_so_when_it_is_served_and_after_the_next_start(tmp_path, studies, monkeypatch):
    model, left = quick_model(tmp_path), tmp_path / "left"
    spy(monkeypatch, Reporter, "labels_checked", lambda *_: shutil.copytree(model.run_dir, left))
    report = lowmem.train(model, lowmem.find_cases(studies)).report
    shutil.copytree(left, model.run_dir, dirs_exist_ok=True)
    assert "Still running when this was written, at 20" in Page(report).text
    assert "<strong>Still running.</strong>" in current_report(model, read_stats(model))

    monkeypatch.setattr(stats, "is_abandoned", lambda *_: True)
    moved = read_stats(model) | {"report": rf"C:\app\model\m\runs\{report.parent.name}\report.html"}
    assert "Interrupted" in current_report(model, moved)
    start_record(model, 1)
    assert ("Interrupted" in Page(report).text, "Still running" in Page(report).text) == (True, False)
    report.unlink()
    assert current_report(model, moved) is None


def test_charts_keep_the_newest_point_and_leave_out_the_curves_of_too_many_labels(tmp_path):
    def curves(labels, count):
        numbers = {f"label {n}": n for n in range(1, labels + 1)}
        scores = [{"dice": n / count, "by_label": dict.fromkeys(numbers, n / count)} for n in range(1, count + 1)]
        epochs = [Epoch(step=n, loss=0, learning_rate=1, **each) for n, each in enumerate(scores, 1)]
        return Curves(class_numbers=numbers, epochs=epochs)

    assert list(legends(charts_html(curves(1, 1), [DICE]))[0]) == ["label 1"]
    page = charts_html(curves(17, 1001), [DICE])
    assert list(legends(page)[0]) == ["mean of the labels"]
    points = re.search(r'points="(.*?)"', page)[1].split()
    assert (points[0], len(points) <= 400) == ("100.0,0.0", True)
    assert "<figure>" not in charts_html(Curves())

    write_curves(tmp_path, curves(2, 3))
    assert read_curves(tmp_path) == curves(2, 3)
    for content in ('{"format": 2, "epochs": []}', '{"epochs": [', "[]"):
        (tmp_path / "curves.json").write_text(content)
        assert read_curves(tmp_path) == read_curves(tmp_path / "deleted") == Curves()


@pytest.mark.slow
def test_training_leaves_every_random_state_alone_and_says_that_one_scan_gives_no_score(tmp_path, studies):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    (tmp_path / "m.yaml").write_text(f"labels: [{ORGANS}]\nmax_epochs: 1\nsteps_per_epoch: 9\nmax_minutes: 1")
    before = states()
    result = lowmem.train(lowmem.load_model("m.yaml"), lowmem.find_cases(studies)[:1])
    assert states() == before
    assert "There is no held-out score" in Page(result.report).text
    assert "no held-out score" in result.notes[0]
    assert 0 < result.data_wait_share < 1


@pytest.mark.slow
def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, studies, monkeypatch, caplog):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(TensorBoard, "log", fail)
    assert lowmem.train(quick_model(tmp_path), lowmem.find_cases(studies)).report.is_file()
    assert caplog.text.count("TensorBoard could not be written") == 1


@pytest.mark.slow
def test_mlflow_gets_the_run_and_a_wrong_uri_is_explained(tmp_path, studies):
    uri, cases = f"sqlite:///{(tmp_path / 'mlflow.db').as_posix()}", lowmem.find_cases(studies)
    result = lowmem.train(quick_model(tmp_path, tracking_uri=uri, labels=["liver (../all)", "spleen"]), cases)
    from mlflow import MlflowClient  # only now, since the trainer turns its telemetry off

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("m").experiment_id])
    assert (run.info.status, run.data.params["roi_size"]) == ("FINISHED", "16,16,16")
    assert run.data.metrics["held_out/mean_dice"] == result.dice
    assert [artifact.path for artifact in client.list_artifacts(run.info.run_id)] == ["report.html"]

    with pytest.raises(lowmem.LowmemError, match=r"sqlite:///mlflow\.db"):
        quick_model(tmp_path, tracking_uri="file:///mlruns")
    with socket.socket() as deaf, pytest.raises(lowmem.LowmemError, match="MLflow cannot be reached") as error:
        deaf.bind(("127.0.0.1", 0))
        lowmem.train(quick_model(tmp_path, tracking_uri=f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}"), cases)
    assert "secret" not in str(error.value)


def test_planes_from_blocks_are_those_of_the_whole_volume(tmp_path):
    voxels, point = blobs((320, 20, 9)), np.array([300, 7, 2])
    entry = Cache(tmp_path).scan(save_nifti(tmp_path / "s.nii", voxels))
    pieces = Planes(entry.geometry, point)
    for box in tiles(voxels.shape, (50, 6, 4)):
        pieces.add(box, voxels[slices(box)])
    expected = [each[::-1, ::-1].T for each in (voxels[:, :, 2], voxels[:, 7], voxels[300])]
    for planes in (pieces, Planes.read(entry, point)):
        assert all(map(np.array_equal, planes.views(), expected))


@pytest.mark.slow
def test_the_stats_pass_through_each_stage_with_what_slicer_needs(tmp_path, studies, monkeypatch):
    written = []
    spy(monkeypatch, stats, "write_json", lambda _, content: written.append(json.loads(json.dumps(content))))
    result = lowmem.train(quick_model(tmp_path, val_interval=1), lowmem.find_cases(studies))
    stages = list(dict.fromkeys(each["stage"] for each in written))
    assert stages[:2] + stages[-3:] == ["starting", "caching 1 of 4", "caching 4 of 4", "training", "done"]
    assert list(dict.fromkeys((each["epoch"], each["total_epochs"]) for each in written)) == [(0, 2), (1, 2), (2, 2)]
    assert not any(None in each.values() for each in written)
    assert set(written[0]) == {"format", "process", "stage", "start_ts", "epoch", "total_epochs"}
    last = written[-1]
    assert (last["best_metric"], last["published"], last["memory"]) == (result.dice, True, result.memory)
    assert list(last["dice"]) == ORGANS.split(",")
