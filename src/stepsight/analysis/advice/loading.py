"""What to change where a step waits for its input."""

from __future__ import annotations

from stepsight.analysis.advice.snippet import Snippet, with_code
from stepsight.analysis.job import Job
from stepsight.analysis.loader import Loader, loader_of

DATA_LOADER = Snippet("loader = DataLoader(..., $options)")
TRAINING_ARGUMENTS = Snippet("args = TrainingArguments(..., $options)")
SAFE_COUNT = Snippet("workers = 1 if isinstance(dataset, torch.utils.data.IterableDataset) else $workers")
SHARDED_DATASET = Snippet("""
    class Sharded(torch.utils.data.IterableDataset):
        def __iter__(self):  # `sources`: your files or records, in one order for all.
            worker = torch.utils.data.get_worker_info()
            for source in sources[worker.id :: worker.num_workers] if worker else sources:
                yield from read(source)

    dataset = Sharded()
""")
HANDLER = Snippet("""
    model_lock = threading.Lock()

    def handle(request):
        inputs = prepare(request)
        with model_lock:
            return model(inputs)
""")

MOVE_INTO_WORKERS = "Move that work into the dataset or the `collate_fn`, where the loader's workers do it ahead."
_DO_LESS = "decode, resize or tokenize once, beforehand, or augment on the GPU"
_NO_SHARDING = "The `IterableDataset` was not seen to shard itself, and without that each worker repeats every sample."


def add_workers(job: Job, needed: int, *, has_gpu: bool) -> str:
    """`needed` is how many would keep up, whatever the cores."""
    loader = loader_of(job)
    workers = min(needed, loader.most_workers or needed)
    prose = f"Load batches ahead in {workers} worker {'process' if workers == 1 else 'processes'}."
    if workers < needed:
        prose += f" Keeping up would take {needed} workers, but there are too few CPU cores, so also {_DO_LESS}."
    if loader.workers is None:
        prose += " The loader's settings are not known: if it has workers already, it needs more than it has."
    options: dict[str, object] = {}
    if has_gpu and loader.pin_memory is False:
        options["pin_memory"] = True
    if not loader.workers:
        prose += " The dataset must then not use the GPU."
    return _with_workers(job, loader, prose, workers, options)


def even_out(job: Job, needed: int, prefetch_factor: int) -> str:
    loader = loader_of(job)
    workers = max(min(needed, loader.most_workers or needed), loader.workers or 1)
    prose = (
        "Find the samples that are slow to load, such as large files or remote reads, and shrink or cache them. "
        "Until then, prefetch more batches, which takes CPU memory."
    )
    if loader.persistent_workers is False:
        prose += f" If the waits come as an epoch starts, set `{_option(job, 'persistent_workers')}=True`."
    return _with_workers(job, loader, prose, workers, {"prefetch_factor": prefetch_factor})


def work_less(job: Job, needed: int) -> str:
    """For workers that have all the cores."""
    prose = f"Make each sample cheaper: {_DO_LESS}. Or give each rank {needed + 1} cores, for {needed} workers."
    if loader_of(job).may_repeat:
        return f"{prose} {_NO_SHARDING} Divide the samples by `torch.utils.data.get_worker_info()` first."
    return (
        f"{prose} Workers that mostly wait for a disk or the network need no core each, so in that case just add more."
    )


def prepare_requests_together() -> str:
    prose = (
        "Let the server take several requests at once, so that one is decoded and tokenized while the model runs "
        "another. Preparation in pure Python holds the GIL, and needs processes in place of threads."
    )
    return with_code(prose, HANDLER)


def _with_workers(job: Job, loader: Loader, prose: str, workers: int, others: dict[str, object]) -> str:
    """Several workers are never offered without what keeps them from repeating samples."""
    first: list[Snippet] = []
    options = {} if workers == loader.workers else {"num_workers": str(workers)}
    if workers > 1 and loader.is_iterable is None:
        prose += " Each worker repeats all of an `IterableDataset`, unless that shards itself by `get_worker_info()`."
        first, options = [SAFE_COUNT], {"num_workers": "workers"}
    elif workers > 1 and loader.may_repeat:
        prose += f" {_NO_SHARDING} Unless it does, first divide its sources among the workers."
        first = [SHARDED_DATASET]
    call = TRAINING_ARGUMENTS if job.framework == "transformers" else DATA_LOADER
    text = ", ".join(f"{_option(job, name)}={value}" for name, value in {**options, **others}.items())
    return with_code(prose, *first, call, workers=workers, options=text)


def _option(job: Job, name: str) -> str:
    return f"dataloader_{name}" if job.framework == "transformers" else name
