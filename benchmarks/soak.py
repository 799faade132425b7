"""Send one server many Runs, by scan id and as uploads, and follow its memory, open files and disk."""

import argparse
import os
from pathlib import Path

import psutil

from benchmarks import apps
from benchmarks.common import scratch_folder
from benchmarks.models import NETWORKS, write_model
from lowmem.memory.peak import tree_bytes
from lowmem.utils.units import MIB
from sample_data.phantom import write_phantom

_SIZE = ((128, 128, 64), (1.5, 1.5, 2.0))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--network", choices=NETWORKS, default="small")
    args = parser.parse_args()
    with scratch_folder() as folder:
        (folder / "tmp").mkdir()
        os.environ["TMPDIR"] = str(folder / "tmp")  # so that the server's temporary files are counted
        write_phantom(folder / "studies" / "scan0.nii.gz", None, 0, *_SIZE)
        with apps.ours(write_model(folder, args.network, 13, spacing_mm=2.0), folder / "studies") as server:
            process = psutil.Process(server.process.pid)
            for number in range(1, args.runs + 1):
                if number % 2:
                    mask = apps.run(server)
                else:
                    write_phantom(folder / "upload.nii.gz", None, number, *_SIZE)
                    mask, _ = server.client.infer(apps.MODEL, "upload", {}, file=str(folder / "upload.nii.gz"))
                Path(mask).unlink()
                if number == 10 or number % 50 == 0:
                    server.client.info()  # by now the reply's files are deleted
                    files = [path for path in folder.rglob("*") if path.is_file() and ".log" not in path.name]
                    print(
                        f"After {number:3d} Runs: {tree_bytes(process.pid) / MIB:.0f} MiB of RAM, "
                        f"{process.num_threads()} threads, {len(process.open_files())} open files, "
                        f"{sum(path.stat().st_size for path in files) / MIB:.1f} MiB in {len(files)} files",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
