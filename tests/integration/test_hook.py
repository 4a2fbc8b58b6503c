"""The sitecustomize through which `stepsight run` gets into a job, with small packages in torch's place."""

import ast
import os
import sys
from pathlib import Path

import pytest
from support import PYTHON, run, script

from stepsight.launcher.job import HOOK_FOLDER

REPORT = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', None), sys.path)"


def hooked(*words, path=(), **options):
    Path("replies").mkdir(exist_ok=True)
    env = {"PYTHONPATH": os.pathsep.join((HOOK_FOLDER, *path)), "STEPSIGHT_REPLIES": str(Path("replies").absolute())}
    return run(PYTHON, *words, env=env, **options)


def package(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    script(text, name)


@pytest.mark.parametrize("own", [None, "print('mine')", "1 / 0", "import absent_module", "raise SystemExit(3)"])
@pytest.mark.parametrize("place", ["PYTHONPATH", "site-packages", "nested"])
def test_the_users_own_sitecustomize_does_what_it_would_without_ours(own, place):
    run(PYTHON, "-m", "venv", "--without-pip", "venv")
    (site,) = Path("venv").glob("lib/*/site-packages")
    if own:
        package(f"{site if place == 'site-packages' else 'mine'}/sitecustomize.py", own)
    status = 1 if own and "SystemExit" in own else 0
    ours = [HOOK_FOLDER] * (2 if place == "nested" else 1)
    plain, done = (
        run("venv/bin/python", "-c", REPORT, env={"PYTHONPATH": os.pathsep.join(path)}, status=status)
        for path in (["mine"], [*ours, "mine"])
    )
    assert (done.stdout, done.stderr.splitlines()[-1:]) == (plain.stdout, plain.stderr.splitlines()[-1:])


def test_it_loads_only_built_in_modules_and_keeps_to_old_syntax():
    listing = ("-c", "import sys; print(*sys.modules)")
    added = set(hooked(*listing).stdout.split()) - set(run(PYTHON, *listing, env={"PYTHONPATH": ""}).stdout.split())
    assert added <= set(sys.builtin_module_names)
    ast.parse(Path(HOOK_FOLDER, "sitecustomize.py").read_text(), feature_version=(3, 6))


def test_each_import_is_followed_once_and_looks_as_it_would():
    package("torch/__init__.py", "print('torch ran')")
    package("torch/data.txt", "some data")
    package("transformers/__init__.py")
    package("transformers/trainer.py", "Trainer = 'the class'")
    package("stepsight/__init__.py")
    package(
        "stepsight/autoload.py",
        """
        def add_to_torch():
            print("after torch")
        def add_to_transformers():
            from transformers.trainer import Trainer
            print("after", Trainer)
        """,
    )
    job = """
        import importlib.machinery, importlib.resources, importlib.util, sys
        assert type(importlib.util.find_spec("torch").loader) is importlib.machinery.SourceFileLoader
        import transformers
        print("stepsight" in sys.modules)
        import torch, transformers.trainer
        assert torch.__loader__ == importlib.machinery.SourceFileLoader("torch", torch.__file__)
        print(importlib.resources.files("torch").joinpath("data.txt").read_text())
        importlib.reload(torch)
    """
    lines = hooked(script(job)).stdout.splitlines()
    assert lines == ["False", "torch ran", "after torch", "after the class", "some data", "torch ran"]


def test_an_import_that_fails_raises_its_own_error_and_can_be_tried_again():
    package("torch.py", "import os\nassert os.environ.get('READY'), 'not yet'")
    package("stepsight.py")
    job = """
        import os
        try:
            import torch
        except AssertionError as error:
            print(error, os.listdir("replies"))
        os.environ["READY"] = "1"
        import torch
    """
    done = hooked(script(job))
    assert (done.stdout, done.stderr) == ("not yet ['reached-python']\n", "")
    assert "No module named 'stepsight.autoload'" in Path("replies/import-failure").read_text()
