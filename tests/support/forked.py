"""Run `python -m MODULE` in a process of its own, but without the seconds that importing torch and MONAI takes."""

import os
import runpy
import sys
import tempfile

from benchmarks.forking import warm_context

_END_SECONDS = 60


class ForkedPython:
    """This takes the place of `subprocess.Popen` for a server. What that server starts in turn is not forked."""

    def __init__(self, command, stdout, stderr, cwd, env):
        python, flag, *words = map(str, command)
        assert (python, flag, stderr) == (sys.executable, "-m", stdout)
        self._process = warm_context().Process(target=_run, args=(words, stdout.name, cwd, env))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"The process {self.pid} has not ended within {timeout} s."
        return self.poll()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait(_END_SECONDS)


def _run(words, log, folder, environment):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that it is looked up in the new environment
    sys.argv[:] = words
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)
