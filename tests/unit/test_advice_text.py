"""What the advice says to each kind of job, and how a fix's lines are shown."""

import ast
import html
import importlib
import itertools
import pkgutil
import re
from dataclasses import replace

import msgspec
import pytest
from summaries import SLOW, two_steps
from support import ROOT
from tensorboard.plugin_util import markdown_to_safe_html

import stepsight
from stepsight.analysis import advice
from stepsight.analysis.advice.snippet import Snippet, reference_to
from stepsight.analysis.job import Job, TransformersModel
from stepsight.summary.fixes import join_fix, split_fix
from stepsight.trackers.tables import tables
from stepsight.trackers.tensorboard.text import texts

LLAMA = TransformersModel("LlamaForCausalLM", attention="eager", has_sdpa=True, has_static_cache=True)
SERVER = Job(framework="serving", generator="transformers", transformers_model=LLAMA, vocabulary=101)
FRAMEWORKS = ["lightning", "transformers", "loop", "serving", None]


def fixes_that_change_numerics(job):
    return [
        *(advice.mixed_precision(job, has_bf16=each, uses_tf32=False) for each in (True, False)),
        *(advice.fuse_attention(job, fell_back=each) for each in (True, False)),
        advice.pad_sizes(job, {101: 128}, is_vocabulary=True),
        advice.channels_last(job, is_3d=False),
        advice.fuse_kernels(job),
        advice.fuse_optimizer(job, "AdamW"),
    ]


def all_fixes(job):
    others = ("launch_less", "pin_inputs", "overlap_inputs", "fetch_results", "read_less", "send_without_waiting")
    return [
        *fixes_that_change_numerics(job),
        *(advice.checkpoint_less(job, share=each) for each in (0.5, 1)),
        *(getattr(advice, name)(job) for name in others),
        advice.wait_less(job),
        advice.overlap_results(),
    ]


def test_every_snippet_is_run_by_a_test():
    """`lines_of` checks that a fix's lines are the snippets that it is given."""
    checked = set()
    for file in (ROOT / "tests").rglob("*.py"):
        if "lines_of(" in (text := file.read_text()):
            checked |= {ast.unparse(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
    snippets = set()
    for _, name, _ in pkgutil.iter_modules(advice.__path__):
        module = importlib.import_module(f"{advice.__name__}.{name}")
        source = (ROOT / "src/stepsight/analysis/advice" / f"{name}.py").read_text()
        made_here = [key for key, each in vars(module).items() if isinstance(each, Snippet) and f"\n{key} = " in source]
        assert name == "snippet" or len(made_here) == source.count("Snippet(")
        snippets |= {f"{name}.{key}" for key in made_here}
    assert len(snippets) > 30
    assert not [file for file in (ROOT / "src/stepsight/analysis").rglob("*.py") if "```" in file.read_text()]
    assert snippets - checked == set()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_fix_is_short_valid_and_for_its_own_framework(framework):
    foreign = {
        "lightning": r"self\.log|LightningModule|precision=\"|gradient_clip_val",
        "transformers": r"TrainingArguments|logging_steps|bf16=True",
    }
    choices = itertools.product([None, LLAMA], [None, "transformers", "own"], [None, "model", "parts"], [False, True])
    for model, generator, entry, flag in choices:
        job = Job(framework=framework, transformers_model=model, generator=generator, entry=entry, vocabulary=101)
        job = replace(job, accumulates=flag, clipping="norm" if flag and framework == "lightning" else None)
        for fix in all_fixes(job):
            prose, code = split_fix(fix)
            ast.parse(code)
            assert "```" not in prose + code
            assert len(prose) < 700
            assert max(map(len, code.split("\n"))) <= 93  # What the terminal has room for.
            for owner, words in foreign.items():
                assert framework in (owner, None) or not re.search(words, fix), fix
        assert all(re.search("numerics|[Rr]ounding", fix) for fix in fixes_that_change_numerics(job))


def test_a_generate_server_is_told_of_a_static_cache_graphs_and_batching():
    for fix in (advice.launch_less(SERVER), advice.read_less(SERVER)):
        assert all(words in fix for words in ('"static"', "CUDA graph", "Batch prompts"))
    assert "cache_implementation" not in advice.launch_less(replace(SERVER, uses_cuda_graphs=True))
    assert "cache_implementation" not in advice.launch_less(replace(SERVER, generator="own"))


def test_what_is_applied_already_is_not_offered():
    assert split_fix(advice.fuse_kernels(Job(is_compiled=True))).code == ""
    assert "fused already" in advice.launch_less(Job(is_compiled=True))
    assert "reduce-overhead" not in advice.launch_less(Job(is_compiled=True, uses_cuda_graphs=True))
    assert advice.fuse_optimizer(Job(optimizer_is_fused=True), "AdamW") is None
    mixed = Job(framework="lightning", precision="bf16-mixed")
    assert split_fix(advice.mixed_precision(mixed, has_bf16=True, uses_tf32=False)).code == ""
    assert "TF32" not in advice.mixed_precision(Job(), has_bf16=True, uses_tf32=True)


def test_what_would_break_the_job_is_not_offered():
    assert advice.fuse_optimizer(Job(framework="lightning", precision="16-mixed", clipping="norm"), "AdamW") is None
    assert advice.fuse_optimizer(Job(optimizer_can_fuse=False), "SGD") is None
    assert "gradient_clip_val" in advice.fuse_optimizer(Job(), "AdamW")
    assert "reduce-overhead" not in advice.launch_less(Job(framework="loop", accumulates=True))
    no_sdpa = Job(transformers_model=replace(LLAMA, has_sdpa=False))
    assert "set_attn_implementation" not in advice.fuse_attention(no_sdpa, fell_back=False)


@pytest.mark.parametrize("padded", [{}, {100: 104}])
def test_a_model_with_no_vocabulary_is_told_of_none(padded):
    assert not re.search("vocabulary|token", advice.pad_sizes(Job(framework="loop"), padded, is_vocabulary=False))


@pytest.mark.parametrize("path", ["experts.0", "a b", "x\n```", "import"])
def test_an_odd_layer_name_stays_a_string(path):
    assert ast.parse(reference_to(path)).body[0].value.args[0].value == path


CODE = f"if a < b & c:\n    print('</pre><script>`x`*y*')\n\n    long = {'1 + ' * 40}1"


def summary_with_code():
    summary = two_steps()
    summary.findings = [msgspec.structs.replace(SLOW, fix=join_fix("Paste `this`.", CODE))]
    return summary


def test_the_terminal_keeps_a_fixs_lines_whole():
    text = repr(summary_with_code())
    assert "\n".join(f"       {line}".rstrip() for line in ["", *CODE.splitlines(), ""]) in text
    assert "```" not in text


def test_pages_and_trackers_show_a_fixs_lines_as_text():
    summary = summary_with_code()
    board = markdown_to_safe_html(texts(summary, "")["findings"])
    for page in (summary.to_html(), stepsight.compare(summary, summary).to_html(), board):
        (shown,) = re.findall("(?s)<pre><code>(.*?)\n?</code></pre>", page)
        assert (html.unescape(shown), "<" in shown, "```" in page) == (CODE, False, False)
        assert "<code>this</code>" in page
    assert tables(summary, 10)["findings"].data[0][-1] == summary.findings[0].fix


def test_a_loader_that_pins_already_is_not_told_to():
    facts = {"num_workers": "2", "pin_memory": "True"}
    assert "pin_memory=True" not in advice.pin_inputs(Job(recorded=facts, framework="loop"))
    assert "pin_memory=True" in advice.pin_inputs(Job(recorded=facts | {"pin_memory": "False"}, framework="loop"))


@pytest.mark.parametrize(
    ("version", "option", "has_layer_class"), [("4.47.0", "torch_dtype", False), ("4.57.1", "dtype", True)]
)
def test_advice_names_only_what_the_jobs_transformers_has(version, option, has_layer_class):
    model = TransformersModel("LlamaForCausalLM", is_checkpointed=True)
    job = Job(
        recorded={"transformers_version": version},
        framework="serving",
        generator="transformers",
        transformers_model=model,
    )
    assert f"(..., {option}=torch." in advice.mixed_precision(job, has_bf16=True, uses_tf32=False)
    assert ("GradientCheckpointingLayer" in advice.checkpoint_less(job, share=0.5)) == has_layer_class
