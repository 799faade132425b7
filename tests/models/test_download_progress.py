"""Downloads are reported in bytes, whoever makes them."""

import io
import zipfile
from types import SimpleNamespace

from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

import lowmem
from lowmem.models.download import download_folder
from lowmem.models.hub_progress import hub_progress
from tests.support.sites import serving


def test_a_download_that_breaks_off_counts_on_from_what_it_has(tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        zipped.writestr("model/weights", bytes(5000))
    with serving({"model.zip": content.getvalue()}) as site, lowmem.report_progress((seen := []).append):
        site.cuts, size = [1000], len(content.getvalue())
        download_folder(f"{site.url}/model.zip", tmp_path / "model")
    steps = [(each.done, each.total) for each in seen if each.unit == "bytes" and not each.is_over]
    assert steps == [(0, size), (1000, size), (1000, size), (size, size)]


def test_the_two_counts_of_the_hubs_xet_client_make_one_loop(capsys):
    with (
        lowmem.report_progress((seen := []).append),
        hub_progress("Downloading") as bar,
        XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=bar) as xet,
    ):
        for received, written in ((30, 0), (60, 50), (80, 100)):
            counts = {"total_transfer_bytes_completed": received, "total_bytes_completed": written, "total_bytes": 100}
            rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
            xet.update_progress(SimpleNamespace(**counts, **rates))
    assert [(each.done, each.outer) for each in seen] == [(done, None) for done in (0, 30, 50, 60, 100, 100)]
    assert capsys.readouterr().err == ""
