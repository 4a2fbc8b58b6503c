"""Real jobs that wait for a test's orders, and the faults to put in their way."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import JOBS, PYTHON, wait_for

from stepsight.launcher import supervisor

OUT = Path("stepsight-out")
STATUS = 7
CHILDREN = (  # Orders that start them in each way, and from a forked child too.
    "import subprocess; assert subprocess.run(['sh', '-c', 'echo | cat >/dev/null; exit 4']).returncode == 4",
    "assert os.waitpid(os.posix_spawn('/bin/true', ['true'], os.environ), 0)[1] == 0",
    "child = os.fork() or os._exit(os.system('exit 3') >> 8); assert os.waitpid(child, 0)[1] >> 8 == 3",
)
_LAUNCHER = """
import importlib, stepsight.cli, stepsight.launcher
for name, seconds in {limits!r}.items():
    module, _, constant = name.rpartition(".")
    module = importlib.import_module("stepsight." + module)
    assert hasattr(module, constant)
    setattr(module, constant, seconds)
stepsight.cli.main()
"""


class Job:
    """jobs/obedient.py. With a tool it runs under `stepsight run`, whose time limits `limits` replaces."""

    def __init__(self, temp, log, *arguments, tool=None, limits=None, env=None):
        command = [PYTHON, JOBS / "obedient.py", *arguments]
        if tool:
            command = [PYTHON, "-c", _LAUNCHER.format(limits=limits or {}), "run", *tool.split(), "--", *command]
        self._log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "TMPDIR": str(temp), **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                bufsize=1,
            )
        self._pid = None

    @property
    def pid(self):
        """The job's own, once it has started."""
        self._pid = self._pid or self._answer()
        return self._pid

    @property
    def said(self):
        return self._log.read_text()

    def do(self, line):
        """Give the number of steps that the job has run."""
        self.tell(line)
        return self._answer()

    def tell(self, line):
        """Give an order that the job may not live to finish."""
        assert self.pid
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def check_aborted(self, number):
        """The launcher must end the job, with one warning, since its ncu was killed or stopped by this signal."""
        assert self.process.wait(90) == 1, self.said
        cause = "has died" if number == signal.SIGKILL else "did nothing for"
        assert self.said.count(f"warning: the ncu that launched the job {cause}") == 1, self.said

    def end(self):
        self.process.stdin.close()
        return self.process.wait()

    def signal(self, number):
        """Give the status of the job, or of its launcher."""
        os.kill(self.pid, number)
        return self.process.wait()

    def _answer(self):
        line = self.process.stdout.readline()
        assert line, f"the job has ended\n{self.said}"
        return int(line)


class Site:
    """Every process of its jobs, and no other, has a TMPDIR in `temp`. That finds the ones that have detached."""

    def __init__(self, undo):
        self.temp = Path("tmp").absolute()
        self.temp.mkdir()
        self._undo, self._jobs, self._earlier = undo, [], {}

    def start(self, *arguments, **options):
        self._jobs.append(Job(self.temp, Path(f"job{len(self._jobs)}.log"), *arguments, **options))
        return self._jobs[-1]

    def processes(self, matching=lambda words: True):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.environ().get("TMPDIR", "")).is_relative_to(self.temp) and matching(process.cmdline()):
                    found.append(process)
        return found

    def send(self, number, matching):
        """Wait until there is such a process, and signal all that there are."""
        found = []
        wait_for(lambda: found.extend(self.processes(matching)) or found)
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return found

    def mount(self, folder, size):
        folder.mkdir(exist_ok=True)
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "test", folder]).returncode:
            pytest.skip("needs to mount a small disk. Run it as root, or with CAP_SYS_ADMIN.")
        self._undo.callback(subprocess.run, ["umount", "--lazy", folder.absolute()], check=True)

    def remember(self):
        """The finished windows so far must never change."""
        files = [file for summary in OUT.glob("*/summary.json") for file in summary.parent.iterdir()]
        assert files
        self._earlier = {file: file.read_bytes() for file in files} | self._earlier

    def check(self):
        """Call when the jobs have ended."""

        def left():
            folders = [each for each in self.temp.glob("stepsight-*") if not each.name.endswith("-kept")]
            links = self.temp.glob("stepsight.*/*")
            return [*folders, *links, *self.temp.glob("NVIDIA-treetracker-*"), *self.processes()]

        with suppress(AssertionError):
            wait_for(lambda: not left())
        assert left() == []
        assert {file: file.read_bytes() for file in self._earlier} == self._earlier
        assert [*OUT.rglob("*.partial"), *OUT.rglob("*.tmp")] == []
        for job in self._jobs:
            assert "Traceback" not in job.said

    def close(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for job in self._jobs:
            with job.process:
                job.process.kill()


def is_nsys(words):
    return bool(words) and Path(words[0].partition(" ")[0]).name.startswith("nsys")


def fill(folder, leaving=0):
    """Give the file that takes the room."""
    filler = folder / "filler"
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - leaving)
    return filler


def remount(folder, mode):
    subprocess.run(["mount", "-o", f"remount,{mode}", folder], check=True)


def contents():
    """The names in each window's folder, sorted."""
    return sorted(sorted(file.name for file in folder.iterdir()) for folder in OUT.iterdir() if folder.is_dir())


def is_launching_ncu(words):
    """Its shell script, itself and its helper."""
    return supervisor.__file__ in words and words[0] != sys.executable


def is_ncu_itself(words):
    return is_launching_ncu(words) and Path(words[0]).name == "ncu"


def is_in_ncus_group(words):
    return supervisor.__file__ in words
