"""Starting jobs of several ranks, and checking their merged summaries."""

from support import JOBS, PYTHON, free_port, windows

JOB = JOBS / "ranks.py"


def torchrun(processes=2):
    address = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return (PYTHON, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address)


def recorded(summary):
    return [row["rank"] for row in summary["ranks"]["rows"]]


def check_straggler(folder, slow=1, world_size=2):
    """The only window of jobs/ranks.py in a folder."""
    (summary,) = windows(folder)
    ranks, top = summary["ranks"], summary["findings"][0]
    assert (recorded(summary), ranks["world_size"], ranks["missing"]) == (list(range(world_size)), world_size, [])
    assert (ranks["straggler"], top["id"], top["evidence"]["rank"]) == (slow, "straggler", slow)
    assert top["evidence"]["phase"] == "data"
    assert sum(finding["lost_ms"] for finding in summary["findings"]) <= summary["window_ms"] * 1.001
    assert (summary["steps"]["first"], summary["steps"]["count"]) == (4, 5)
    return summary
