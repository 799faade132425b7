"""Follow the tutorial as its reader does: type its commands, and send the requests of the buttons that it names."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import requests
import SimpleITK as sitk
from monailabel.client import MONAILabelClient

from benchmarks.server import Server, kill_tree
from tests.docs.pages import ROOT, read

_SECONDS = 300  # for any one step
_SHELL = ["powershell", "-Command"] if os.name == "nt" else ["bash", "-c"]
_STEP = re.compile(
    r"^```sh\n(?P<command>.*)\n```"
    r"|^ +\| `(?P<option>\w+)` \| (?P<value>.*) \|"
    r"|[Cc]lick \*\*(?P<button>[\w ]+)\*\*"
    r"|press (?P<interrupt>Ctrl\+C)",
    re.MULTILINE,
)


class Reader:
    """This reader works in `folder`, which stands for the project's folder, and keeps what each step has shown."""

    def __init__(self, folder):
        self.folder, self.printed, self.clicked, self._options = folder, {}, [], {}
        shutil.copytree(ROOT / "sample_data", folder / "sample_data")
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # as after activating .venv
            "XDG_CACHE_HOME": str(folder / "cache"),
            "WIN_PD_OVERRIDE_LOCAL_APPDATA": str(folder / "cache"),
        }

    def follow(self):
        """Do every step after the installation, in the page's order."""
        buttons = {"Train": self._train, "Next Sample": self._next, "Run": self._run, "Submit Label": self._submit}
        with ExitStack() as self._cleanup:
            for step in _STEP.finditer(read("tutorial.md").partition("\n## 2. ")[2]):
                if command := step["command"]:
                    (self._start_server if command.startswith("lowmem serve") else self._type)(command)
                elif step["option"]:
                    self._options[step["option"]] = step["value"]
                elif step["button"]:
                    buttons[step["button"]]()
                    self.clicked.append(step["button"])
                    self.info = self.server.client.info()
                else:
                    self._end_server()
        return self

    def _type(self, command):
        done = subprocess.run(
            [*_SHELL, command], cwd=self.folder, env=self._environment, capture_output=True, text=True, timeout=_SECONDS
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        self.printed[command] = done.stdout

    def _start_server(self, command):
        """Start it without activating .venv, so that no task can rely on the `python` of the PATH."""
        log = self.folder / "terminal.log"
        output = self._cleanup.enter_context(log.open("wb"))
        arguments = [Path(sys.executable).with_name("lowmem"), *command.split()[1:], "--port", "0"]
        environment = self._environment | {"PATH": str(self.folder)}
        process = subprocess.Popen(arguments, cwd=self.folder, env=environment, stdout=output, stderr=output)
        self._cleanup.callback(process.wait, _SECONDS)
        self._cleanup.callback(kill_tree, process.pid)
        deadline = time.monotonic() + _SECONDS
        while not (ready := re.search(r"In Slicer: +(\S+)\s", text := log.read_text(errors="replace"))):
            assert process.poll() is None, text
            assert time.monotonic() < deadline, text
            time.sleep(0.2)
        url = ready[1]
        self.server = Server(url, process, MONAILabelClient(url, tmpdir=str(self.folder), client_id="reader"), log)
        self.info = self.server.client.info()

    def _end_server(self):
        """Note how the server answers a browser, and end it."""
        url, sites = self.server.url, {"own": self.server.url, "other": "http://127.0.0.1:1"}
        self.statuses = {
            name: [
                requests.request(method, url + path, headers={"Origin": origin}, timeout=_SECONDS).status_code
                for method, path in [("GET", "/"), ("GET", "/datastore/"), ("POST", "/activelearning/first")]
            ]
            for name, origin in sites.items()
        }
        self.served_log = requests.get(f"{url}/logs/", {"text": True, "lines": 10_000}, timeout=_SECONDS).text
        children = psutil.Process(self.server.process.pid).children(recursive=True)
        self.server.process.terminate()  # the server takes this as it takes Ctrl+C
        self.server.process.wait(_SECONDS)
        self.left_running = psutil.wait_procs(children, timeout=10)[1]

    def _table(self, section):
        """Return the name of the first model, and its options as Slicer sends them."""
        name, task = next(iter(self.info[section].items()))
        return name, {key: value[0] if isinstance(value, list) else value for key, value in task["config"].items()}

    def _train(self):
        name, table = self._table("trainers")
        typed = {key: type(table[key])(text) for key, text in self._options.items()}
        self.server.client.train_start(name, table | typed)
        assert self.server.wait_for_training(_SECONDS)["status"] == "DONE", self.server.log.read_text()[-3000:]

    def _next(self):
        self.sample = self.server.client.next_sample(next(iter(self.info["strategies"])), {})["id"]

    def _run(self):
        name, table = self._table("models")
        request = table | {"result_extension": ".nrrd", "result_dtype": "uint8"}
        self.mask, self.reply = self.server.client.infer(name, self.sample, request)

    def _submit(self):
        sitk.WriteImage(sitk.ReadImage(self.mask), label := str(self.folder / "submitted.nii.gz"))
        names = [{"name": name, "idx": number} for number, name in enumerate(self.info["labels"], start=1)]
        self.server.client.save_label(self.sample, label, params={"label_info": names})
