"""What a subprocess has said of its scans outlasts the few lines that MONAI Label keeps."""

from lowmem_app.routes.task_logs import TaskLog

PREFIX = "[2026-01-05 10:00:00,000] [7] [MainThread] [INFO] (lowmem.utils.progress:90) - "


def test_the_progress_over_scans_stays_while_inner_loops_come_and_go():
    log = TaskLog(maxlen=2)

    def steps_after(text):
        log.append(PREFIX + text)
        return [(step.what, step.done, step.total) for step in log.steps()]

    assert steps_after("Scans: 1 of 4, 0:03:00 left") == [("Scans", 1, 4)]
    for done in (10, 20, 30):
        assert steps_after(f"Windows: {done} of 80, 0:00:40 left") == [("Scans", 1, 4), ("Windows", done, 80)]
    assert steps_after("Segmented a.nii.gz.") == [("Scans", 1, 4)]
    assert steps_after("Scans: 2 of 4, 0:02:00 left") == [("Scans", 2, 4)]
    assert len(log) == 2
