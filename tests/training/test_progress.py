"""A Train is one loop, also in a fold or in other processes."""

import pytest
from torch.multiprocessing import start_processes

import lowmem
from benchmarks.forking import warm_context
from lowmem.training.launch import launch
from lowmem.utils.progress import counting
from tests.support.helpers import quick_model
from tests.support.reporting_ranks import report_and_die

pytestmark = pytest.mark.slow


def test_a_train_counts_all_its_epochs_and_the_folds_count_on_when_they_are_resumed(tmp_path, studies, monkeypatch):
    monkeypatch.setattr("lowmem.reporting.reporter.Reporter.open", lambda *_: None)
    model = quick_model(tmp_path, steps_per_epoch=2, spacing=4, workers=0)

    def stop_after_a_fold(progress):
        seen.append(progress)
        if progress.what == "Folds" and progress.done:
            raise KeyboardInterrupt

    seen = []
    with pytest.raises(KeyboardInterrupt), lowmem.report_progress(stop_after_a_fold):
        lowmem.cross_validate(model, studies, 2)
    training = [each for each in seen if each.what == "Training"]
    assert [each.done for each in training] == [0, 25, 50, 75, 100, 100]
    assert (training[0].seconds_left, training[1].seconds_left > 0, training[-1].seconds_left) == (None, True, 0)
    assert ["Folds", "Training", "Steps of epoch 2"] in [[loop.what for loop in each.nested()] for each in seen]

    with lowmem.report_progress((seen := []).append):
        lowmem.cross_validate(model, studies, 2)
    assert [each.done for each in seen if each.what == "Folds"] == [1, 2, 2]


def test_the_leaders_loops_and_the_ranks_warnings_reach_the_caller_even_if_they_die(monkeypatch, caplog):
    def start(*arguments, **options):
        return start_processes(*arguments, **options | {"start_method": warm_context().get_start_method()})

    monkeypatch.setattr("lowmem.training.launch.start_processes", start)
    with lowmem.report_progress((seen := []).append), counting("Folds", 5):
        with pytest.raises(lowmem.LowmemError, match="has died"):
            launch(report_and_die, 2)
        reports = [([loop.what for loop in each.nested()], each.done, each.is_over) for each in seen[1:]]
    outer, inner = ["Folds", "Epochs of rank 0"], ["Folds", "Epochs of rank 0", "Steps"]
    assert reports == [(outer, 0, False), (inner, 0, False), (inner, 1, False), (inner, 1, True), (outer, 0, True)]
    ours = [record.message for record in caplog.records if record.name == "lowmem"]
    assert sorted(ours) == ["[rank 0] Look out.", "[rank 1] Look out."]
