"""The options, each defined once. The front ends' signatures and the flags of `stepsight run` are made from these.

An option is a field with its check, and a description in the docstring, whose first sentence is the flag's help.
"""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from stepsight.config import checks
from stepsight.config.ranks import check_ranks
from stepsight.config.trackers import check_trackers


@dataclass(frozen=True, repr=False)  # dcgm_url can hold a password.
class Options:
    """Records the steps `skip` to `skip + count - 1`, and logs their summary.

    Args:
        skip: The window's first step, counted from zero. With None, windows open only on demand.
        count: The number of steps in a window.
        every: The number of steps from one window's start to the next. By default there is one window.
        out_dir: Each window gets a new folder under this one. By default it is `stepsight-out`.
        trackers: Where to log: names such as "wandb", "mlflow" or "tensorboard", runs, Lightning loggers, or objects
            with `log(summary, files)` and optionally `log_live(reading)`. By default, those that the job already uses.
        tool: What records the window: "torch", "nsys" or "ncu". The last two have to start the job, so if they
            didn't, torch records and the command for them is printed. By default, the tool that started it, or torch.
        upload_raw: Send the raw capture to the tracker too.
        batch_size: The samples in one batch of this rank, for the samples per second. By default it is read from the
            batch's shapes.
        peak_tflops: The GPU's dense 16-bit peak in TFLOP/s, for the MFU. By default it is looked up by the GPU's name.
        launch_skip: Under ncu, the number of matching kernel launches to skip.
        launch_count: Under ncu, the number of kernel launches to measure.
        kernel: Under ncu, a regular expression to find in the demangled names of the kernels to measure.
        slow_factor: Record a window when steps become this many times slower than their recent median.
        alert_after_s: Send a W&B alert when the run has stalled, or has been slow, for this many seconds.
            Slow is `slow_factor` times the usual step, or else 1.5 times. MLflow and TensorBoard get the alert's text.
        cooldown_s: The minimum seconds between two windows that slow_factor opens, and between two alerts of a kind.
        max_disk_gb: The cap on raw captures, past which the oldest are removed. None keeps them all.
        max_memory_gb: The most memory that a torch.profiler window may add to the job. Past it the window is cut, which
            also holds a training job's stall to about 5 s for each GB. None lifts the limit.
        live_interval_s: The seconds in each live reading, which the flag's value 0 turns off. In a
            script, use None for that.
        dcgm_url: The address of a dcgm-exporter, for live counters on a GPU from before Hopper.
        prometheus: Serve Prometheus metrics on this loopback port, or on "HOST:PORT". True means port 9464.
        ranks: The ranks to record: "all", a rank, or a list such as "0,4-7". In training, rank zero merges their
            windows, and by default records alone. In a server each has its own summary, and by default all record.
    """

    skip: Annotated[int | None, checks.whole_number(0)] = 20
    count: Annotated[int, checks.whole_number(1)] = 5
    _: KW_ONLY
    every: Annotated[int | None, checks.whole_number(1)] = None
    out_dir: Annotated[str | os.PathLike[str] | None, checks.folder] = None
    trackers: Annotated[Iterable[Any] | None, check_trackers] = None
    tool: Annotated[str | None, checks.tool_name] = None
    upload_raw: Annotated[bool, checks.switch] = False
    batch_size: Annotated[int | None, checks.whole_number(1)] = None
    peak_tflops: Annotated[float | None, checks.over(0)] = None
    launch_skip: Annotated[int | None, checks.whole_number(0)] = None
    launch_count: Annotated[int | None, checks.whole_number(1)] = None
    kernel: Annotated[str | None, checks.regex] = None
    slow_factor: Annotated[float | None, checks.over(1)] = None
    alert_after_s: Annotated[float | None, checks.at_least(1)] = None
    cooldown_s: Annotated[float, checks.at_least(0)] = 600
    max_disk_gb: Annotated[float | None, checks.at_least(0)] = 5
    max_memory_gb: Annotated[float | None, checks.over(0)] = 1
    live_interval_s: Annotated[float | None, checks.at_least(1)] = 5
    dcgm_url: Annotated[str | None, checks.exporter_url] = None
    prometheus: Annotated[bool | int | str | None, checks.host_and_port] = None
    ranks: Annotated[int | str | Iterable[int] | None, check_ranks] = None


@dataclass(frozen=True, repr=False, kw_only=True)
class ServerOptions(Options):
    """The options of `@profiled`, where a step is a call.

    Args:
        time_limit_s: A window closes after this many seconds, with the calls that have ended.
    """

    time_limit_s: Annotated[float, checks.over(0)] = 30
