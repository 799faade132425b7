"""A run resumes after Stop or a crash, and earlier weights can be served again."""

import json
from statistics import fmean

import pytest
import torch
from filelock import FileLock

import lowmem
from lowmem.cli import main
from lowmem.data.cases import Case
from lowmem.models.checkpoint import read_checkpoint
from lowmem.networks.build import build_network
from lowmem.optimization.learner import Learner
from lowmem.reporting.stats import read_stats
from lowmem.training import fit, loop, rollback
from lowmem.training.resuming import resume_path
from tests.support.gpus import spy
from tests.support.helpers import ORGANS, TINY_NETWORK, publish_random_weights, quick_model, scripted_validation


class StopError(BaseException):
    pass


@pytest.fixture
def cases(studies):
    return lowmem.find_cases(studies)


def model_in(folder, **settings):
    base = {"network": TINY_NETWORK | {"dropout_prob": 0.1}, "max_epochs": 3, "val_interval": 1, "spacing": 1.6}
    return quick_model(folder, **base | settings)


def rates_of(model, cases, stop_after=None):
    """The learning rate of each step that one call of `train` takes."""
    rates = []

    def count(learner, batch, rate, placement):
        if len(rates) == stop_after:
            raise StopError
        rates.append(rate)

    with pytest.MonkeyPatch.context() as patch:
        spy(patch, Learner, "step", count)
        if stop_after is None:
            lowmem.train(model, cases)
        else:
            with pytest.raises(StopError):
                lowmem.train(model, cases)
    return rates


def weights(model):
    return read_checkpoint(model.published_path).state


@pytest.mark.slow
@pytest.mark.parametrize("stops", [[4], [3, 4], [8]])
@pytest.mark.parametrize("saves_each_step", [False, True])
def test_a_resumed_run_ends_with_the_very_same_weights(tmp_path, cases, monkeypatch, stops, saves_each_step):
    if saves_each_step:
        monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    whole, cut = model_in(tmp_path, name="whole"), model_in(tmp_path)
    expected = rates_of(whole, cases[:2])
    for stop in stops:
        rates_of(cut, cases[:2], stop)
    done = sum(stops) if saves_each_step else sum(stop // 3 * 3 for stop in stops)
    assert rates_of(cut, cases[:2]) == expected[done:]
    torch.testing.assert_close(weights(cut), weights(whole), rtol=0, atol=0)
    assert (read_stats(cut)["resumed_at"], read_stats(cut)["epoch"]) == (done, 3)
    assert (resume_path(cut).exists(), len(list(cut.runs_dir.iterdir())), cut.earlier_dir.exists()) == (False, 1, False)


@pytest.mark.slow
def test_a_run_that_was_stopped_in_its_last_validation_only_validates(tmp_path, cases, monkeypatch):
    model = model_in(tmp_path, val_interval=9)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        scripted_validation(patch)
        lowmem.train(model, cases)
    assert not model.published_path.exists()
    assert rates_of(model, cases) == []
    assert read_stats(model)["published"]


@pytest.mark.slow
def test_the_time_that_was_spent_counts_and_what_was_chosen_stays(tmp_path, cases, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    spy(monkeypatch, Learner, "step", lambda *_: now.__setitem__(0, now[0] + 6))
    (tmp_path / "auto.yaml").write_text(f"labels: [{ORGANS}]\nmax_minutes: 1\nsteps_per_epoch: 3\ndevice: cpu")
    model = lowmem.load_model("auto.yaml", {"pretrained": False})
    rates_of(model, cases[:2], stop_after=7)
    now[0] += 3600
    monkeypatch.setattr("lowmem.autoconfig.choose.largest_that_fits", None)
    assert len(rates_of(model, cases)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"max_epochs": 2},
        {"learning_rate": 1e-4},
        {"seed": 1},
        {"pretrained": False},
        {"labels": "liver"},
        {"spacing": 2},
    ],
)
def test_changed_settings_start_a_new_schedule(tmp_path, cases, caplog, change):
    caplog.set_level("INFO", "lowmem")
    rates_of(model_in(tmp_path), cases[:2], stop_after=4)
    assert len(rates_of(model_in(tmp_path, **change), cases[:2])) == 3 * change.get("max_epochs", 3)
    assert f"cut short: {next(iter(change))}." in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("served_now", [0.3, 0.8])
def test_new_labels_and_other_workers_do_not_but_the_scores_start_afresh(tmp_path, cases, monkeypatch, served_now):
    scripted_validation(monkeypatch, 0.9, served_now, 0.4, 0.5)
    model = model_in(tmp_path, val_split=0.5)
    rates_of(model, cases[:3], stop_after=4)
    relabelled = [Case(case.name, case.scan, cases[3].label) for case in cases[:3]]
    result = lowmem.train(model_in(tmp_path, val_split=0.5, workers=0), relabelled)
    assert (read_stats(model)["resumed_at"], result.dice, result.published) == (3, max(served_now, 0.5), True)


@pytest.mark.slow
def test_weights_that_were_put_there_since_are_what_training_goes_on_from(tmp_path, cases):
    model = model_in(tmp_path)
    rates_of(model, cases[:2], stop_after=4)
    publish_random_weights(model)
    assert len(rates_of(model, cases[:2])) == 9


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut", "flipped", "newer"])
def test_a_state_that_cannot_be_read_is_kept_and_training_starts_anew(tmp_path, cases, caplog, damage):
    model = model_in(tmp_path)
    rates_of(model, cases[:2], stop_after=4)
    path = resume_path(model)
    content = bytearray(path.read_bytes())
    if damage == "newer":
        torch.save(torch.load(path) | {"format": 99}, path)
    else:
        content[content.index(torch.load(path)["learner"]["optimizer"]["momenta"][0].numpy().tobytes())] ^= 1
        path.write_bytes(content[: len(content) // 2] if damage == "cut" else content)
    content = path.read_bytes()
    assert len(rates_of(model, cases[:2])) == 9
    assert "cannot be read" in caplog.text
    assert [kept.read_bytes() for kept in model.run_dir.glob("*.resume")] == [content]


@pytest.mark.slow
@pytest.mark.parametrize(("dice", "published"), [(0.5, False), (0.58, True)])
def test_weights_for_more_labels_must_come_near_the_served_ones(tmp_path, cases, monkeypatch, dice, published):
    publish_random_weights(quick_model(tmp_path, labels="spleen,liver"))
    scores = iter([fit.Scores({}, {"liver": 0.9, "spleen": 0.9}, 0.9, {}), fit.Scores({}, {}, dice, {})])
    monkeypatch.setattr(fit, "score", lambda *_: next(scores))
    model = quick_model(tmp_path, max_epochs=1)
    assert lowmem.train(model, cases).published == published
    assert read_stats(model)["served_dice"] == pytest.approx(0.6)


@pytest.mark.slow
def test_one_command_restores_the_earlier_weights_and_loses_none(tmp_path, cases, capsys):
    def restore(*more, status=0):
        assert main(["restore", "--model=m", f"--set=labels={ORGANS}", *map(str, more)]) == status
        return "".join(capsys.readouterr())

    model, versions = quick_model(tmp_path), []
    assert "no earlier weights" in restore(status=1)
    for _ in range(3):
        lowmem.train(model, cases[:1])
        versions.append(model.published_path.read_bytes())
    for expected in (1, 2):
        restore()
        assert model.published_path.read_bytes() == versions[expected]
    oldest = restore("--list").splitlines()[-1]
    restore(oldest)
    assert model.published_path.read_bytes() == versions[0]
    assert {path.read_bytes() for path in model.earlier_dir.iterdir()} == set(versions)

    assert "cannot be read" in restore(cases[0].scan, status=1)
    with FileLock(model.run_dir / "train.lock"):
        assert "being trained" in restore(status=1)
    assert model.published_path.read_bytes() == versions[0]


@pytest.mark.slow
def test_the_weights_that_training_began_with_can_be_restored(tmp_path, cases):
    torch.save(build_network(quick_model(tmp_path).configured).state_dict(), "first.pt")
    model = quick_model(tmp_path, weights="first.pt", spacing=1.5)
    trained = lowmem.train(model, cases[:1]).weights.read_bytes()
    for _ in range(2):  # the second time, the rejected weights are the later ones in earlier/
        rollback.serve_earlier_weights(model)
        assert model.weights_path() == tmp_path / "first.pt"
        assert trained in [path.read_bytes() for path in model.earlier_dir.iterdir()]
        trained = lowmem.train(model.with_request({"seed": 1}), cases[:1]).weights.read_bytes()


@pytest.mark.slow
def test_a_request_changes_neither_the_mask_nor_the_score_of_weights_without_a_record(tmp_path, cases):
    torch.save(build_network(quick_model(tmp_path).configured).state_dict(), "first.pt")
    model = quick_model(tmp_path, weights="first.pt", spacing=1.5, max_epochs=1)
    asked = model.with_request({"spacing": 4, "intensity": "none"})
    plain, other = (lowmem.segment(cases[0].scan, each, f"{n}.nii") for n, each in enumerate((model, asked)))
    assert plain.path.read_bytes() == other.path.read_bytes()
    assert sum("which Run keeps to" in note for note in other.notes) == 2
    expected = lowmem.evaluate(model, cases).by_case
    lowmem.train(asked, cases)
    (held_out,) = json.loads((model.run_dir / "split.json").read_text())["validation"]
    assert read_stats(model)["served_dice"] == pytest.approx(fmean(expected[held_out].values()))
