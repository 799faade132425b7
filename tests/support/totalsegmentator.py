"""Seeded weights for TotalSegmentator's tasks, and their zips as its releases have them."""

import io
import zipfile

from benchmarks.totalsegmentator_runs import results_in
from benchmarks.totalsegmentator_weights import edited_checkpoint, write_task
from lowmem.models.importers.totalsegmentator_tasks import table


def write_decisive(home, name, **options):
    """Write networks with much background and few rival labels, as trained ones have.

    TotalSegmentator sums logits in fp16, which decides the many close calls among all of a seeded network's labels.
    """
    for folder in write_task(home, name, **options):
        with edited_checkpoint(folder) as content:
            weight, bias = (content["network_weights"][f"decoder.seg_layers.1.{key}"] for key in ("weight", "bias"))
            rivals = slice(1, None, 2 if len(bias) < 40 else 9)
            bias[1:] -= 300
            bias[rivals] += 255
            weight *= 8
            bias *= 8


def releases(home):
    """Return the zip of each network in `home`, by its path below TotalSegmentator's releases."""
    zips, results = {}, results_in(home)
    for network in {network for task in table().tasks.values() for network in task.networks}:
        if files := list((results / network.folder).rglob("*")):
            with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
                for file in files:
                    zipped.write(file, file.relative_to(results))
            zips[f"{network.release}/{network.folder}.zip"] = content.getvalue()
    return zips
