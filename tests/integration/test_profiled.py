"""`@profiled` changes nothing about a handler, and its windows hold the calls that were asked for."""

import asyncio
import functools
import gc
import inspect
import pickle
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import spans, wait_for, windows

import stepsight
from stepsight import StepsightError
from stepsight.session.calls.call import CallRegistry


@pytest.fixture(params=["idle", "near a window", "recorded"])
def profiled(request, monkeypatch):
    """A call does more in each of these states than in the one before."""
    decorator = stepsight.profiled(skip=None, count=10**6, out_dir="stepsight-out", trackers=[])
    warm_up = decorator(lambda: None)
    if request.param == "idle":
        warm_up()
        wait_for(lambda: CallRegistry.current.notify_from)
    elif request.param == "near a window":
        monkeypatch.setattr("stepsight.session.calls.driver.CallDriver._choose_calls_to_notify", lambda self: None)
    else:
        decorator.arm()
        wait_for(lambda: CallRegistry.current.ended_in_window is not None)
    yield decorator
    gc.collect()
    assert not CallRegistry.current.open
    assert not CallRegistry.current.busy_threads
    decorator.close()


def start(**options):
    """A decorator whose window is open."""
    decorator = stepsight.profiled(skip=None, out_dir="stepsight-out", trackers=[], **options)
    decorator.arm()
    wait_for(lambda: CallRegistry.current.ended_in_window is not None)
    time.sleep(0.05)
    return decorator


def result(decorator):
    decorator.close()
    return decorator.summaries[-1]


def plain(a: int, *, b: "str" = "") -> object:
    """Its doc."""
    return a


async def coroutine(a: int, *, b: "str" = ""):
    await asyncio.sleep(0)
    return a


def generator(a: int, *, b: "str" = ""):
    yield a


async def async_generator(a: int, *, b: "str" = ""):
    yield a


KINDS = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_the_signature_and_the_kind_are_kept(function):
    wrapped = stepsight.profiled(function)
    assert inspect.signature(wrapped) == inspect.signature(function)
    assert (wrapped.__name__, wrapped.__doc__) == (function.__name__, function.__doc__)
    assert wrapped.__globals__ is function.__globals__  # Where FastAPI looks up postponed annotations.
    for kind in KINDS:
        assert kind(wrapped) == kind(function) == kind(stepsight.profiled(functools.partial(function, 1)))


def test_methods_and_callable_objects(profiled):
    class Model:
        @profiled
        def method(self, x):
            return self, x

        @profiled
        @classmethod
        def of_class(cls, x):
            return cls, x

        @profiled
        @staticmethod
        def static(x):
            return x

        async def __call__(self, x):
            return x

    model = Model()
    assert (model.method(1), model.of_class(2), model.static(3)) == ((model, 1), (Model, 2), 3)
    assert model.method.summaries is profiled.summaries
    assert inspect.iscoroutinefunction(profiled(model))
    assert asyncio.run(profiled(model)(4)) == 4


def test_results_and_exceptions_are_the_same_objects(profiled):
    thing, error = object(), KeyError("mine")

    def fail():
        raise error

    async def fail_later():
        await asyncio.sleep(0)
        raise error

    for _ in range(2):
        assert profiled(plain)(thing) is asyncio.run(profiled(coroutine)(thing)) is thing
    for call in (profiled(fail), lambda: asyncio.run(profiled(fail_later)()), lambda: profiled(plain)()):
        with pytest.raises((KeyError, TypeError)) as caught:
            call()
        assert caught.value is error or caught.type is TypeError
        assert caught.value.__context__ is None


def _script(log, rng):
    """A generator that answers whatever it is sent or thrown in ways of its own."""
    try:
        for turn in range(4):
            try:
                log.append((yield turn))
            except (ValueError, GeneratorExit) as error:
                log.append(type(error))
                if (choice := rng.random()) < 0.5:
                    raise
                if choice < 0.7 or isinstance(error, GeneratorExit):
                    break
        return "returned"
    finally:
        log.append("finally")


async def _async_script(log, rng):
    try:
        for turn in range(4):
            try:
                await asyncio.sleep(0)
                log.append((yield turn))
            except (ValueError, GeneratorExit) as error:
                log.append(type(error))
                if rng.random() < 0.6 or isinstance(error, GeneratorExit):
                    raise
    finally:
        await asyncio.sleep(0)
        log.append("finally")


async def _converse(function, seed):
    log, rng = [], random.Random(seed)
    stream, prefix = function(log, random.Random(seed)), "a" * (inspect.unwrap(function) is _async_script)
    for action in [("send", None), *rng.choices([("send", 7), ("throw", ValueError), ("close",)], [5, 2, 1], k=6)]:
        try:
            answer = getattr(stream, prefix + action[0])(*action[1:])
            log.append(await answer if prefix else answer)
        except Exception as error:
            log.append((type(error), getattr(error, "value", None)))
    await stream.aclose() if prefix else stream.close()
    return log


@pytest.mark.parametrize("function", [_script, _async_script])
def test_streams_behave_as_undecorated_under_any_conversation(profiled, function):
    async def compare():
        for seed in range(200):
            assert await _converse(profiled(function), seed) == await _converse(function, seed)

    asyncio.run(compare())


def test_cancellation_reaches_the_handler_and_can_be_refused(profiled):
    @profiled
    async def handler(refuse):
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError as error:
            if not refuse:
                raise
            await asyncio.sleep(0)
            return error.args

    async def main():
        tasks = [asyncio.create_task(handler(refuse)) for refuse in (False, True)]
        await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel("why")
        await asyncio.wait(tasks)
        return tasks[0].cancelled(), tasks[1].result()

    assert asyncio.run(main()) == (True, ("why",))


@pytest.mark.parametrize("annotated", [False, True])
def test_a_stream_left_open_is_closed_once_when_the_loop_ends(profiled, caplog, annotated):
    log, kept = [], []

    async def main():
        for _ in range(20):
            kept.append((stepsight.annotate("x") if annotated else profiled)(_async_script)(log, random.Random(0)))
            await anext(kept[-1])

    asyncio.run(main())
    assert log.count("finally") == 20
    assert not caplog.records


def test_a_chunk_is_not_kept_alive(profiled):
    @profiled
    def chunks():
        yield torch.zeros(1)

    stream = chunks()
    chunk = weakref.ref(next(stream))
    assert chunk() is None


@pytest.mark.parametrize("given", [100, int, "predict"])
def test_misuse_is_explained(given):
    with pytest.raises(StepsightError, match="by name"):
        stepsight.profiled(given)


@pytest.mark.parametrize(
    "options",
    [{"time_limit_s": 0}, {"slow_factor": 1}, {"slow_factor": True}, {"cooldown_s": None}, {"max_disk_gb": "5"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(StepsightError, match=next(iter(options))):
        stepsight.profiled(**options)


def test_disabled_it_leaves_the_function_alone(monkeypatch):
    monkeypatch.setenv("STEPSIGHT_DISABLE", "1")

    def handler():
        return 1

    assert stepsight.profiled(skip=0)(handler) is handler
    assert callable(handler.arm)


def test_it_adds_no_graph_break(profiled):
    compiled = torch.compile(profiled(lambda x: x.sin() + 1), backend="eager", fullgraph=True)
    assert torch.equal(compiled(torch.zeros(2)), torch.ones(2))


@stepsight.profiled
def by_name():
    return 1


def test_a_handler_can_be_pickled():
    assert pickle.loads(pickle.dumps(by_name)) is by_name


def test_scheduled_windows_of_lone_calls(monkeypatch):
    monkeypatch.setattr("stepsight.session.calls.driver.LONE_CALL_WAIT_S", 30)

    @stepsight.profiled(skip=2, count=3, every=10, out_dir="stepsight-out", trackers=[])
    def handler():
        time.sleep(0.002)

    for _ in range(27):
        handler()
    handler.close()
    assert spans() == [(2, 3), (12, 3), (22, 3)]
    assert all(each["serving"]["unprofiled_p50_ms"] >= 2 for each in windows())
    assert all(each["serving"]["baseline_is_alike"] for each in windows())


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_calls_of_several_handlers_fill_exactly_one_window(seed):
    rng = random.Random(seed)
    count = rng.randint(20, 200)
    profiled = stepsight.profiled(skip=rng.randint(0, 300), count=count, out_dir="stepsight-out", trackers=[])

    @profiled
    def blocking():
        time.sleep(rng.random() / 500)

    @profiled
    async def waiting():
        await asyncio.sleep(rng.random() / 500)
        blocking()  # A part of this call, and no call of its own.

    def busy():
        return not list(Path("stepsight-out").glob("*/*.json"))

    async def clients():
        async def client():
            while busy():
                await waiting()

        await asyncio.gather(*(client() for _ in range(16)))

    def client():
        while busy():
            blocking()

    with ThreadPoolExecutor(8) as pool:
        threads = [pool.submit(client) for _ in range(8)]
        asyncio.run(clients())
    assert not any(thread.exception() for thread in threads)
    summary = result(profiled)
    serving = summary.serving
    assert summary.steps.count == serving.calls == sum(each.calls for each in serving.handlers.values()) == count
    assert (serving.failed, serving.cancelled, serving.unfinished) == (0, 0, 0)
    assert set(serving.handlers) <= {"blocking", "waiting"}
    assert 1 < serving.concurrency <= 24


def test_streams_are_timed_to_their_last_chunk_with_their_own_phases():
    profiled, decode = start(count=8), stepsight.annotate("decode")

    async def chunks(pause):
        with stepsight.annotate("prefill"):
            await asyncio.sleep(0.05)
        for _ in range(2):
            yield "chunk"
            with decode:
                await asyncio.sleep(pause)

    @profiled
    def returns_a_stream(pause):
        return chunks(pause)

    async def read(handler, pause):
        return [chunk async for chunk in handler(pause)]

    async def main():
        await asyncio.gather(*(read(profiled(chunks), 0.05) for _ in range(4)))
        await asyncio.gather(*(read(returns_a_stream, 0.15) for _ in range(4)))

    asyncio.run(main())
    summary = result(profiled)
    quick, slow = (summary.serving.handlers[name] for name in ("chunks", "returns_a_stream"))
    assert 50 <= quick.first_chunk.p50_ms <= quick.latency.p50_ms - 100
    assert 50 <= slow.first_chunk.p50_ms <= slow.latency.p50_ms - 300
    assert summary.serving.phases["decode"].host_ms >= 200  # The mean over calls, and not the time that any was open.
    assert summary.phases["decode"].host_ms == pytest.approx(8 * summary.serving.phases["decode"].host_ms)
    assert "8 calls from call 0" in repr(summary)
    assert "returns_a_stream" in summary.to_html()


def test_failed_dropped_and_endless_calls_and_the_time_limit():
    profiled = start(count=10, time_limit_s=1)
    stream, dropped = profiled(generator), profiled(lambda: generator(1))
    profiled(plain)(1)
    with pytest.raises(ZeroDivisionError):
        profiled(lambda: 1 / 0)()
    dropped()
    next(stream(1))
    endless = stream(1)
    next(endless)
    wait_for(lambda: profiled.summaries)
    serving, notes = profiled.summaries[0].serving, profiled.summaries[0].notes
    assert (serving.calls, serving.failed, serving.cancelled, serving.unfinished) == (4, 1, 2, 1)
    assert "4 of 10 calls had ended when the time limit of 1 s passed." in notes
    assert list(endless) == []


def test_a_window_that_saw_no_call_waits_for_traffic_once(capfd):
    profiled = start(count=2, time_limit_s=0.3)
    handler = profiled(plain)
    wait_for(lambda: not list(Path("stepsight-out").iterdir()))
    time.sleep(0.3)
    assert CallRegistry.current.ended_in_window is None
    handler(1)
    wait_for(lambda: CallRegistry.current.ended_in_window is not None)
    wait_for(lambda: "no call came" in capfd.readouterr().err)
    assert not profiled.summaries


def test_no_call_waits_for_a_slow_start_or_stop(monkeypatch):
    from stepsight.capture.torch.threaded import ThreadedTorchBackend

    gates = {name: (threading.Event(), threading.Event()) for name in ("start", "stop")}
    for name, (reached, go_on) in gates.items():
        real = getattr(ThreadedTorchBackend, name)

        def held(*args, real=real, reached=reached, go_on=go_on):
            reached.set()
            assert go_on.wait(60)
            return real(*args)

        monkeypatch.setattr(ThreadedTorchBackend, name, held)
    handler = stepsight.profiled(skip=0, count=3, out_dir="stepsight-out", trackers=[])(coroutine)

    async def main():
        for reached, go_on in gates.values():
            while not reached.is_set():
                await handler(1)
            assert [await handler(n) for n in range(50)] == list(range(50))
            go_on.set()

    asyncio.run(main())
    steps = result(handler).steps
    assert (steps.count, steps.first >= 50) == (3, True)


def test_the_jobs_own_torch_profiler_takes_over():
    profiled = start(count=10)
    profiled(plain)(1)
    with torch.profiler.profile() as own:
        torch.ones(3).sin()
    assert "aten::sin" in [event.name for event in own.events()]
    assert "the job started a torch profiler of its own" in " ".join(result(profiled).notes)


def test_a_torch_without_the_known_symbols_still_records(monkeypatch):
    monkeypatch.setattr("stepsight.capture.torch.kineto._SYMBOLS", ["absent"] * 5)
    profiled = start(count=1)
    profiled(plain)(1)
    summary = result(profiled)
    assert summary.steps.count == 1
    assert "held the GIL" in summary.notes[0]


@pytest.mark.provokes("StepsightError")
def test_an_unwritable_folder_warns_once_and_calls_go_on(capfd):
    Path("file").touch()
    handler = stepsight.profiled(skip=0, count=1, every=2, out_dir="file/out", trackers=[])(plain)
    assert [handler(n) for n in range(20)] == list(range(20))
    handler.close()
    assert capfd.readouterr().err.count("can't be written to") == 1


def test_handlers_with_other_options_share_the_last(capfd):
    first = stepsight.profiled(skip=50, count=9, out_dir="unused")(plain)
    second = stepsight.profiled(skip=None, count=3, out_dir="stepsight-out", trackers=[])(lambda: 1)
    bare = stepsight.profiled(generator)
    assert "share one capture" in capfd.readouterr().err
    first.arm()
    wait_for(lambda: CallRegistry.current.ended_in_window is not None)
    time.sleep(0.05)
    first(1), second(), list(bare(1))
    assert set(result(bare).serving.handlers) == {"plain", "<lambda>", "generator"}


def test_calls_that_turn_slow_open_one_window_in_a_cool_down():
    handler = stepsight.profiled(skip=None, count=2, slow_factor=5, out_dir="stepsight-out", trackers=[])(
        lambda seconds: time.sleep(seconds)
    )
    for seconds, calls in ((0.005, 130), (0.05, 50), (0.005, 130), (0.05, 45)):
        for _ in range(calls):
            handler(seconds)
    handler.close()
    (summary,) = handler.summaries
    assert 130 < summary.steps.first < 180
    assert summary.serving.unprofiled_p50_ms > 25
    assert summary.serving.baseline_is_alike
    assert summary.spread.baseline_error_pct is not None
    assert "calls of <lambda> slowed from" in " ".join(summary.notes)
