"""Advice on sizes and on the order of a tensor's memory."""

from __future__ import annotations

from collections.abc import Mapping

from stepsight.analysis.advice.snippet import Snippet, reference_to, with_code
from stepsight.analysis.job import Job

RESIZE = Snippet("""
    $model.resize_token_embeddings($to)
    if $model.can_generate():
        config = $model.generation_config
        config.suppress_tokens = [*(config.suppress_tokens or []), *range($size, $to)]
""")
PAD_HEAD = Snippet("""
    # In place of `logits = head(hidden)`:
    weight = torch.nn.functional.pad(head.weight, (0, 0, 0, $extra))
    bias = None if head.bias is None else torch.nn.functional.pad(head.bias, (0, $extra))
    logits = torch.nn.functional.linear(hidden, weight, bias)[..., :$size]
""")
CONVERT_MODEL = Snippet("model.to(memory_format=torch.$layout)")
CONVERT_INPUT = Snippet("images = images.contiguous(memory_format=torch.$layout)  # First in `forward`.")


def pad_sizes(job: Job, padded: Mapping[int, int], *, is_vocabulary: bool) -> str:
    """`padded` has each size that is misaligned, and what to pad it to. It is empty with no operators."""
    if is_vocabulary and padded:
        size = job.vocabulary if job.vocabulary is not None and job.vocabulary in padded else max(padded)
        return _pad_vocabulary(job, size, padded)
    if padded:
        fix = f"Round these sizes up: {_listed(padded)}."
    else:
        fix = "Round these products' sizes, and the starts of slices, up to multiples of 8: `size + -size % 8`."
    fix += " A wider layer is a different model, which your checkpoints won't fit: pad with zeros to keep its results."
    if job.transformers_model and job.vocabulary:
        fix += " For a sequence's length, give the tokenizer or the collator `pad_to_multiple_of=8`."
    return fix


def channels_last(job: Job, *, is_3d: bool) -> str:
    layout = "channels_last_3d" if is_3d else "channels_last"
    caution = " Where `.view` then raises, as in flattening, use `.reshape`. Other kernels run, so rounding changes."
    if job.framework == "transformers" and (job.transformers_model is None or job.transformers_model.path):
        prose = f"Convert the input to `{layout}`, and the layers follow. The Trainer can't save converted weights."
        return with_code(prose + caution, CONVERT_INPUT, layout=layout)
    when = "once it is loaded" if job.only_infers else "before you make the optimizer or wrap it"
    if job.framework in ("lightning", "transformers"):
        when = "before the Trainer gets it"
    return with_code(
        f"Convert the model to `{layout}` {when}. Its inputs follow.{caution}", CONVERT_MODEL, layout=layout
    )


def _pad_vocabulary(job: Job, size: int, padded: Mapping[int, int]) -> str:
    to, others = padded[size], {each: to for each, to in padded.items() if each != size}
    also = f" Round up {_listed(others)} too." if others else ""
    if (model := job.transformers_model) and job.vocabulary == size:
        when = "" if job.only_infers else ", before the optimizer is made"
        prose = (
            f"Pad the vocabulary from {size} to {to}{when}. This changes numerics and the checkpoints' shapes: the new "
            "logits take a little probability until training drives them down, so never sample their ids."
        )
        return with_code(prose + also, RESIZE, model=reference_to(model.path), size=size, to=to)
    prose = (
        f"Pad the vocabulary from {size} to {to} in the output layer, and cut the new logits off. Checkpoints stay as "
        f"they are, and only rounding changes. A new model can have {to} rows from the start, if you never sample the "
        "new ids."
    )
    if job.framework is None:
        prose += f" In transformers that is `resize_token_embeddings({to})`."
    return with_code(prose + also, PAD_HEAD, size=size, extra=to - size)


def _listed(padded: Mapping[int, int]) -> str:
    return ", ".join(f"{size} to {to}" for size, to in padded.items())
