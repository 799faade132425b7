"""Train a small model on phantoms, segment one that it has not seen, and serve them to Slicer."""

import argparse
import logging
import os
import sys
import time
from pathlib import Path

import lowmem
from lowmem import cli
from lowmem.batch.preview import preview_path
from lowmem.memory.peak import PeakMemory, TreeMemory
from sample_data.phantom import write_studies

ROOT = Path(__file__).resolve().parent.parent
SHAPE, SPACING_MM, ORGANS = (128, 128, 80), (2.0, 2.0, 3.0), 4
MODEL = """\
description: A small network for the demo's phantoms
labels: [{labels}]
spacing: 4
roi_size: 32
intensity: [-300, 900]
network: {{_target_: SegResNet, init_filters: 8, blocks_down: [1, 1, 2], blocks_up: [1, 1]}}
batch_size: 2
max_epochs: 4
max_minutes: 3
cache_dir: ../../cache
"""


def main() -> None:
    parser = argparse.ArgumentParser("python run.py demo", description=__doc__)
    parser.add_argument("--no-serve", action="store_true", help="exit instead of starting the server")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--folder", type=Path, default=ROOT / "demo", help="where the demo writes its files")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lowmem").setLevel(logging.INFO)

    folder = args.folder.resolve()
    try:
        train_and_segment(folder)
    except lowmem.LowmemError as error:
        sys.exit(str(error))
    if not args.no_serve:
        options = ["--model", "phantom", "--app", str(folder / "app"), "--port", str(args.port)]
        print(flush=True)
        sys.exit(cli.main(["serve", str(folder / "studies"), *options]))


def train_and_segment(folder: Path) -> None:
    start = time.monotonic()
    app, studies, unseen = folder / "app", folder / "studies", folder / "unseen"
    print(f"Writing phantoms to {folder}", flush=True)
    labels = write_studies(studies, 6, 2, SHAPE, SPACING_MM, ORGANS)
    write_studies(unseen, 1, 0, SHAPE, SPACING_MM, ORGANS, first_seed=100)
    model_file = app / "models" / "phantom.yaml"
    if not model_file.exists():
        model_file.parent.mkdir(parents=True, exist_ok=True)
        model_file.write_text(MODEL.format(labels=", ".join(labels)))
    model = lowmem.load_model("phantom", app_dir=app)

    with PeakMemory(TreeMemory(os.getpid())) as memory:
        lowmem.train(model, lowmem.find_cases(studies))
        cases = lowmem.find_cases(unseen)
        lowmem.segment_batch(cases[0].scan, model, mask := folder / "unseen_mask.nii.gz", preview=True, overwrite=True)
        scores = lowmem.evaluate(model, cases)
    print(f"\nUnseen phantom: {scores}")
    print(f"Its mask: {mask}")
    print(f"A picture of it: {preview_path(mask)}")
    print(f"Peak memory: {memory.gib_above_idle:.2f} GiB above idle ({memory.peak_bytes / 2**30:.2f} GiB in all)")
    print(f"Time: {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
