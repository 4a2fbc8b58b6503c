"""Each option is defined once, and signatures, type checkers, LightningCLI and the command line all see it."""

import inspect
import re

import pytest
import yaml
from support import JOBS, PYTHON, ROOT, STEPSIGHT, run, script

import stepsight
from stepsight import huggingface, lightning
from stepsight.config.options import Options, ServerOptions
from stepsight.config.signatures import list_options

OPTIONS = list_options(Options)
CLI = f"""
    import sys
    sys.path.insert(0, {str(JOBS)!r})
    import lightning.pytorch as pl
    from lightning.pytorch.cli import LightningCLI
    from tiny import model_class

    LightningCLI(model_class(pl), run=False)
"""
CALLBACK = "stepsight.lightning.StepsightCallback"


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("front_end", [stepsight.Profiler, lightning.StepsightCallback, huggingface.StepsightCallback])
def test_a_front_ends_signature_and_help(front_end):
    parameters = inspect.signature(front_end).parameters
    assert {name: each.default for name, each in parameters.items()} == vars(Options())
    assert [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY] == ["skip", "count"]
    for option in OPTIONS.values():
        assert option.description
        assert f"{option.name}: {option.description}" in front_end.__init__.__doc__
    with pytest.raises(TypeError, match="skpi"):
        front_end(skpi=1)


def test_the_decorators_signature():
    function, *parameters = inspect.signature(stepsight.profiled).parameters.values()
    assert (function.default, {each.name: each.default for each in parameters}) == (None, vars(ServerOptions()))


def test_mypy_checks_names_and_types_and_keeps_a_handlers_type():
    program = script("""\
        import stepsight
        from stepsight.lightning import StepsightCallback

        @stepsight.profiled(skip=None, time_limit_s=3, ranks=[0])
        def handler(text: str) -> int: return 1
        @stepsight.profiled
        def bare(text: str) -> int: return 1
        stepsight.Profiler(1, 2, out_dir="here"), StepsightCallback(skip=None, prometheus=True)

        stepsight.profiled(skpi=1)  # wrong
        stepsight.profiled(count="five")  # wrong
        stepsight.Profiler(time_limit_s=3)  # wrong
        StepsightCallback(skpi=1)  # wrong
        handler(3)  # wrong
        bare(3)  # wrong
    """)
    options = ("--config-file", ROOT / "pyproject.toml", "--follow-imports=silent", "--allow-untyped-calls")
    said = run(PYTHON, "-m", "mypy", *options, program, status=1, env={"MYPYPATH": str(ROOT / "src")}).stdout
    assert set(re.findall(r"(?m)^job.py:(\d+): error", said)) == {"10", "11", "12", "13", "14", "15"}, said


def test_lightning_cli_prints_and_describes_every_option():
    chosen = (f"--trainer.callbacks+={CALLBACK}", "--trainer.callbacks.skip=7")
    (callback,) = yaml.safe_load(run(PYTHON, script(CLI), *chosen, "--print_config").stdout)["trainer"]["callbacks"]
    assert callback == {"class_path": CALLBACK, "init_args": vars(Options(skip=7))}
    described = words(run(PYTHON, script(CLI), f"--trainer.callbacks.help={CALLBACK}", env={"COLUMNS": "999"}).stdout)
    assert [name for name, option in OPTIONS.items() if option.description not in described] == []


def test_stepsight_run_has_a_flag_for_each():
    said = words(run(*STEPSIGHT, "run", "--help").stdout)
    assert [name for name in OPTIONS if f"--{name.replace('_', '-')} " not in said] == ["trackers"]
    assert OPTIONS["count"].description in said
    dry = run(*STEPSIGHT, "run", "--dry-run", "--tool", "torch", "--skip", 0, "--cooldown-s", 2, "--", "true").stdout
    assert '{"tool": "torch", "skip": 0, "cooldown_s": 2.0}' in dry
