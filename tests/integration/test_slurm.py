"""Jobs on a real Slurm, whose two nodes are both this machine."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from distributed import JOB, check_straggler
from support import PYTHON, ROOT, free_port, run, skip_outside_ci, wait_for

SCRIPT = ROOT / "integrations/slurm/profile.sbatch"
PATH = os.pathsep.join([str(Path(PYTHON).parent), os.environ["PATH"], "/usr/sbin"])
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
NodeName=node0 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def cluster():
    """Gives the variables that lead to it. Only those who can read its key can use it."""
    if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        skip_outside_ci("Slurm is not installed. Install Debian's slurmctld, slurmd, slurm-client and munge.")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path has to be short.
        env = {"PATH": PATH, "SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        facts = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "home": home}
        (home / "slurm.conf").write_text(CONFIGURATION.format(ports=[free_port() for _ in range(3)], **facts))
        (home / "key").write_bytes(secrets.token_bytes(64))
        (home / "key").chmod(0o600)

        def start(*command):
            log = stack.enter_context(open("cluster.log", "a"))
            daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge", *files)
        wait_for((home / "munge").exists)
        start("slurmctld", "-D")
        for node in ("node0", "node1"):
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: run("sinfo", "--noheader", "--format=%D %t", env=env).stdout.split() == ["2", "idle"])
        stack.callback(run, "scancel", "--partition=all", env=env)
        yield env


def submit(env, *words):
    """Give the job's output, once it has ended well."""
    command = ["sbatch", "--wait", "--output=job.log", *map(str, words)]
    done = subprocess.run(command, env=os.environ | env, timeout=400, check=False)
    output = Path("job.log").read_text()
    assert done.returncode == 0, output
    return output


def test_the_batch_script_merges_the_reports_of_two_nodes(cluster, nsys):
    env = cluster | {"NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    words = ("--out-dir", "shared folder", "--", JOB, "ddp", "--slow", 3, "--delay-ms", 400)
    output = submit(env, "--cpus-per-task=2", SCRIPT, *words)
    assert check_straggler("shared folder", slow=3, world_size=4)["source"]["tool"] == "nsys"
    assert len(list(Path("shared folder").rglob("*.nsys-rep"))) == 2
    assert (output.count("rank 3 (straggler)"), "nodes: node0 node1" in output) == (1, True)


def test_lightning_merges_the_ranks_that_srun_starts(cluster):
    env = cluster | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = f"srun {PYTHON} {JOB} lightning-ddp --nodes 2 --ranks all"
    output = submit(env, "--nodes=2", "--ntasks-per-node=1", f"--wrap={command}")
    assert check_straggler("lightning-ddp")["source"]["tool"] == "torch"
    assert output.count("rank 1 (straggler)") == 1


def test_the_batch_script_without_a_script_says_how_to_use_it():
    assert run(SCRIPT, "train.py", status=2).stderr.startswith("usage: sbatch")
