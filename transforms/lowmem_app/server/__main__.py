"""Be the process that `lowmem serve` starts. Its arguments come from that command, which has checked them."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from lowmem import LowmemError
from lowmem.utils.process_ids import exit_with_ancestor
from lowmem_app.server import APP_DIR


def main() -> None:
    # Once uvicorn has shut down, it raises the signal again. Python's own handler would wait for a Run's thread.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = argparse.ArgumentParser()
    parser.add_argument("--parent", type=int)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--studies")
    parser.add_argument("--app", type=Path)
    parser.add_argument("--conf", type=json.loads)
    args = parser.parse_args()
    exit_with_ancestor(args.parent)
    installed = str(Path(__file__).parent)
    # MONAI Label reads these when it is imported, here and in each task. A task cannot start without PYTHONPATH.
    os.environ |= {
        APP_DIR: str(args.app),
        "MONAI_LABEL_APP_DIR": installed,
        "MONAI_LABEL_APP_CONF": json.dumps(args.conf),
        "MONAI_LABEL_STUDIES": args.studies,
        "MONAI_LABEL_SERVER_PORT": str(args.port),
        "PYTHONPATH": os.environ.get("PYTHONPATH") or installed,
    }
    try:
        from lowmem_app.conf import flags_from_conf, require_known_models

        # These refusals come before MONAI Label is imported, which takes several times as long as torch.
        flags_from_conf(args.conf)
        require_known_models(args.conf, args.app)
        from lowmem_app.server.listening import listen

        listen(args.host, args.port, args.app)
    except (LowmemError, OSError) as error:
        sys.exit(f"lowmem: {error}")


if __name__ == "__main__":
    main()
