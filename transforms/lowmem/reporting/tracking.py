"""Send curves and overlays to TensorBoard, and curves to MLflow if `tracking_uri` is set."""

import io
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from lowmem.errors import LowmemError
from lowmem.reporting.history import History, Overlay
from lowmem.reporting.overlays import with_legend
from lowmem.settings.layers import as_text
from lowmem.settings.schema import RECORDED, TrainSettings


class TensorBoard:
    """This tracker writes event files into the run's folder."""

    def __init__(self, folder: Path, history: History) -> None:
        from torch.utils.tensorboard import SummaryWriter  # this takes a second, which only a trainer should spend

        # What a killed run logged after its last saved step is hidden.
        self._writer = SummaryWriter(str(folder), purge_step=history.steps + 1 if history.steps else None)

    def log(self, step: int, values: Mapping[str, float], overlays: Sequence[Overlay]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        for place, overlay in enumerate(overlays, start=1):
            pixels = np.array(Image.open(io.BytesIO(with_legend(overlay.png, overlay.class_numbers))))
            self._writer.add_image(f"worst/{place}", pixels, step, dataformats="HWC")
        self._writer.flush()  # Stop kills the process without warning

    def close(self, report: Path, is_done: bool) -> None:
        self._writer.close()


class MLflow:
    """This tracker has an MLflow client of its own, so that a caller's active run is left alone."""

    def __init__(self, name: str, settings: TrainSettings, folder: Path, history: History) -> None:
        # Unless told otherwise, MLflow reports its use to its makers, and tries a dead server for minutes.
        defaults = {"DISABLE_TELEMETRY": "true", "HTTP_REQUEST_MAX_RETRIES": "1", "HTTP_REQUEST_TIMEOUT": "20"}
        for key, value in defaults.items():
            os.environ.setdefault(f"MLFLOW_{key}", value)
        from mlflow import MlflowClient, MlflowException

        try:
            self._client = client = MlflowClient(settings.tracking_uri)
            known = client.get_experiment_by_name(name)
            # A database holds no files, and would put them wherever the trainer was started.
            files = None if settings.tracking_uri.startswith("http") else (folder.parent.parent / "mlflow").as_uri()
            experiment = known.experiment_id if known else client.create_experiment(name, files)
            try:
                self._run = client.get_run(history.mlflow_run or "none").info.run_id
                client.update_run(self._run, "RUNNING")
            except MlflowException:
                self._run = history.mlflow_run = client.create_run(experiment, run_name=history.run).info.run_id
                for key in RECORDED:
                    client.log_param(self._run, key, as_text(getattr(settings, key))[:500])
        except Exception as error:  # each database driver has errors of its own
            reason = re.sub(r"://[^/@\s]*@", "://", str(error))
            raise LowmemError(f"MLflow cannot be reached at 'tracking_uri'. Mend or unset it. {reason}") from None

    def log(self, step: int, values: Mapping[str, float], overlays: Sequence[Overlay]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        metrics = [Metric(_metric_name(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._run, metrics)

    def close(self, report: Path, is_done: bool) -> None:
        if report.is_file():
            self._client.log_artifact(self._run, str(report))
        self._client.set_terminated(self._run, "FINISHED" if is_done else "FAILED")


def _metric_name(name: str) -> str:
    """Replace what MLflow refuses in a name: most punctuation, and anything that looks like a path with dots."""
    return "/".join(re.sub(r"[^\w -]", "_", part) for part in name.split("/", 1))[:250]
