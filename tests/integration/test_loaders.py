"""What a window says of a slow loader, and whether its advice is safe to paste."""

import gc
import os
import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from pasting import Module, Net, lightning_options, lines_of, paste, trainer_options
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from traces import GEMM, analyse, kernel, own

from stepsight import Profiler, huggingface, lightning, markers
from stepsight.analysis.advice import loading
from stepsight.capture.loaders import Loaders
from stepsight.system import cores

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SIZE = 24
MAP = {"iterable_dataset": False, "pin_memory": True, "prefetch_factor": 2, "cores": 16}


def sample(index):
    return {"x": torch.full((8,), index / SIZE), "labels": torch.tensor(float(index))}


class Samples(Dataset):
    def __init__(self, seconds=0, size=SIZE):
        self.seconds, self.size = seconds, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return sample(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, range(SIZE))


class ShardedStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return map(sample, range(worker.id, SIZE, worker.num_workers) if worker else range(SIZE))


def recorded():
    (file,) = Path("stepsight-out").glob("*/capture.pt.trace.json")
    (mark,) = re.findall(f'{markers.to_label(markers.JOB)}[^"]*', file.read_text())
    return markers.window_facts(markers.from_label(mark)[0])


def stall(waits, before=(), line=None, **facts):
    """The finding for steps that wait so many ms for input, and then keep the GPU busy for 10."""
    baseline_ms = 10 + sum(before) / len(before) if before else None
    events, now = [own(markers.window_mark(baseline_ms=baseline_ms), -1)], 0
    for number, wait in enumerate(waits):
        fed = now + wait
        events += [own("step", now, fed + 10, number), own("data", now, fed), kernel(fed, fed, fed + 10, GEMM)]
        if line:
            events.append(own(f"{markers.LINE} {line}", fed, number=wait * 10**6))
        now = fed + 10
    job = markers.facts_mark(markers.JOB, fetch_ms=",".join(map(str, before)) or None, **facts)
    return next((each for each in analyse(*events, own(job, now)).findings if each.id == "input-stall"), None)


@pytest.mark.parametrize(
    ("waits", "facts", "verdict", "advice"),
    [
        ([40] * 5, {"num_workers": 0}, "missing", "num_workers=5)"),
        ([80] * 5, {"num_workers": 0}, "missing", "num_workers=10)"),
        ([80] * 5, {"num_workers": 0, "cores": 4, "pin_memory": False}, "missing", "num_workers=3, pin_memory=True)"),
        ([0, 0, 0, 55] * 3, {"num_workers": 4}, "too few", "num_workers=12)"),
        ([13] * 8, {"num_workers": 2}, "too few", "num_workers=6)"),
        ([0, 0, 90, 0, 0, 0, 0, 35, 0, 0], {"num_workers": 2}, "uneven", "prefetch_factor=7)"),
        ([0, 0, 0, 55] * 3, {"num_workers": 4, "cores": 4}, "out of cores", "13 cores"),
    ],
)
def test_the_waits_say_what_is_wrong_with_the_workers(waits, facts, verdict, advice):
    finding = stall(waits, **MAP | facts)
    assert finding.evidence["workers"] == verdict
    assert advice in finding.fix


def test_waits_that_the_window_missed_are_taken_from_the_steps_before_it():
    finding = stall([0] * 5, before=[0, 0, 0, 60] * 3, num_workers=4, **MAP)
    assert (finding.evidence["workers"], finding.lost_ms) == ("too few", pytest.approx(5 * 15, rel=0.01))


@pytest.mark.parametrize(
    ("line", "verdict"),
    [("a.py:3 in augment", "bypassed"), ("a.py:9 in main, through dataloader.py:9 in _try_get_data", "too few")],
)
def test_workers_are_not_blamed_for_the_jobs_own_work(line, verdict):
    finding = stall([20] * 5, line=line, num_workers=2, **MAP)
    assert (finding.evidence["workers"], "line" in finding.evidence) == (verdict, verdict == "bypassed")


def test_a_plain_loop_with_no_workers_is_shown_its_datasets_line():
    with Profiler(skip=1, count=3, trackers=[]) as profiler:
        for _ in profiler.steps(DataLoader(Samples(0.03, size=5))):
            pass
    evidence = profiler.summaries[0].findings[0].evidence
    line = f"test_loaders.py:{Samples.__getitem__.__code__.co_firstlineno + 1} in __getitem__"
    assert (evidence["workers"], evidence["line"]) == ("missing", line)


@pytest.mark.parametrize("framework", ["loop", "lightning", "transformers"])
def test_each_framework_records_its_loader_and_the_fetches_before_the_window(framework):
    options, data = {"skip": 10, "count": 1, "trackers": []}, Samples(0.03, size=12)
    loader = DataLoader(data, num_workers=1, prefetch_factor=3)
    if framework == "loop":
        with Profiler(**options) as profiler:
            list(profiler.steps(enumerate(loader)))
    elif framework == "lightning":
        pl.Trainer(callbacks=[lightning.StepsightCallback(**options)], **lightning_options()).fit(Module(Net()), loader)
    else:
        own_options = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 3, "dataloader_pin_memory": False}
        args = transformers.TrainingArguments(
            **trainer_options(max_steps=12, per_device_train_batch_size=1, **own_options)
        )
        transformers.Trainer(
            Net(), args, train_dataset=data, callbacks=[huggingface.StepsightCallback(**options)]
        ).train()
    facts = recorded()
    expected = {"num_workers": "1", "prefetch_factor": "3", "pin_memory": "False", "iterable_dataset": "False"}
    assert expected.items() <= facts.items()
    assert 1 <= int(facts["cores"]) <= os.cpu_count()
    assert len(markers.times(facts["fetch_ms"])) == 4


def test_of_several_loaders_the_one_being_iterated_is_found_and_none_is_disturbed_or_kept():
    gc.collect()
    validation, training = DataLoader(Samples(), num_workers=3), DataLoader(Stream(), batch_size=None)
    loaders = Loaders()
    assert "num_workers" not in loaders.facts()
    batches = iter(training)
    assert {"num_workers": 0, "iterable_dataset": True, "shards_itself": False}.items() <= loaders.facts().items()
    assert next(batches)["labels"] == 0
    loaders.use(validation)
    assert loaders.facts()["num_workers"] == 3
    gone = weakref.ref(validation)
    del validation
    assert gone() is None


@pytest.mark.parametrize(
    ("quota", "ranks", "expected"), [("max 100000", 4, 16), ("800000 100000", 2, 4), ("1 9", 1, 1)]
)
def test_cores_are_limited_by_the_container_and_shared_by_the_ranks(quota, ranks, expected, monkeypatch):
    Path("cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "_CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert cores.cores_per_rank(ranks) == expected


class Watching(Net):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x, labels):
        self.seen += labels.tolist()
        return super().forward(x, labels)


def facts_of(dataset, framework):
    """As a window would record them, with the loader that the framework makes."""
    loader = DataLoader(dataset)
    if framework == "transformers":
        args = transformers.TrainingArguments(**trainer_options())
        loader = transformers.Trainer(Net(), args, train_dataset=dataset).get_train_dataloader()
    loaders = Loaders()
    loaders.use(loader)
    return loaders.facts()


@pytest.mark.parametrize("framework", ["loop", "lightning", "transformers"])
@pytest.mark.parametrize(
    ("dataset", "case", "workers"),
    [
        (Samples(), "missing", 2),
        (Samples(), "uneven", 2),
        (Samples(), "unknown", 2),
        (Stream(), "missing", 2),
        (Stream(), "unknown", 1),
        (ShardedStream(), "missing", 2),
    ],
    ids=lambda each: type(each).__name__ if isinstance(each, Dataset) else str(each),
)
def test_the_advice_runs_and_no_sample_repeats(dataset, case, workers, framework):
    facts = {} if case == "unknown" else facts_of(dataset, framework)
    waits = [40] * 5
    if case == "uneven":
        waits, facts = [0, 0, 90, 0, 0], facts | {"num_workers": 1}
    fix = stall(waits, **facts | {"framework": framework, "cores": 3}).fix
    snippets = [loading.TRAINING_ARGUMENTS if framework == "transformers" else loading.DATA_LOADER]
    if case == "unknown":
        snippets.insert(0, loading.SAFE_COUNT)
    elif type(dataset) is Stream:
        snippets.insert(0, loading.SHARDED_DATASET)
    code = "\n\n".join(lines_of(fix, *snippets))
    names = {"dataset": dataset, "sources": range(SIZE), "read": lambda index: [sample(index)]}
    model = Watching()
    if framework == "transformers":
        pasted = paste(code, options=trainer_options(max_steps=SIZE // 4), **names)
        trainer = transformers.Trainer(model, pasted["args"], train_dataset=pasted["dataset"])
        loader = trainer.get_train_dataloader()
        trainer.train()
    else:
        loader = paste(code.replace("(...,", "(dataset, batch_size=4,"), **names)["loader"]
        if framework == "lightning":
            pl.Trainer(**lightning_options()).fit(Module(model), loader)
        else:
            for batch in loader:
                model(**batch)
    assert (loader.num_workers, sorted(model.seen)) == (workers, list(range(SIZE)))


def test_a_servers_requests_are_prepared_together():
    both_are_preparing = threading.Barrier(2, timeout=60)

    def prepare(request):
        both_are_preparing.wait()
        return torch.tensor(request)

    code = lines_of(loading.prepare_requests_together(), loading.HANDLER)
    handle = paste(code, threading=threading, prepare=prepare, model=torch.square)["handle"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(handle, [2, 3])) == [4, 9]
