"""The verdict and the findings as text."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from stepsight.summary import Summary
from stepsight.summary.figures import Finding
from stepsight.summary.formats import as_ms, as_pct, clip, headline_span, per_unit
from stepsight.summary.headline import headline_figures

_BUSY_ENOUGH_PCT = 75  # Under this, a run with no findings is not called healthy.
_GOOD_MFU_PCT = 35  # Where well-tuned training begins. It is also enough as the tensor cores' measured activity.
_NEAR_ROOFLINE_PCT = 60  # As a mean over the step, of each operator's share of its own limit.
_MAX_TITLE = 200


class Verdict(NamedTuple):
    """The sentence that a summary opens with."""

    tone: str  # "fix", "healthy" or "unsure".
    text: str


def judge(summary: Summary) -> Verdict:
    if summary.findings is None:
        return Verdict("unsure", "This summary was made without findings: summarize its capture again to get them.")
    if summary.findings and (best := summary.findings[0]).lost_ms > 0:
        text = f"{title(best)}: a fix could win back about {gain_and_share(summary, best)}."
        if summary.attainable_step_ms and sum(each.lost_ms > 0 for each in summary.findings) > 1:
            text += f" With all the fixes, a step could take about {as_ms(summary.attainable_step_ms)}."
        return Verdict("fix", text)
    if summary.findings:
        first = title(summary.findings[0])
        return Verdict("unsure", f"{first}. The time that this costs could not be measured.")
    if (doubt := _doubt(summary)) is not None:
        return Verdict("unsure", f"Nothing worth fixing was found{doubt}.")
    busy = f"the GPU is busy {headline_figures(summary).gpu_busy_pct:.0f}% of {headline_span(summary)}"
    if (merit := _merit(summary)) is not None:
        return Verdict("healthy", f"This run looks healthy: {busy}, {merit}, and nothing worth fixing was found.")
    if summary.compute.mfu_pct is not None:
        return Verdict(
            "unsure", f"Nothing worth fixing was found, though the MFU is only {as_pct(summary.compute.mfu_pct)}."
        )
    return Verdict(
        "unsure", f"Nothing worth fixing was found, and {busy}. With no MFU, its work may still be wasteful."
    )


def title(finding: Finding) -> str:
    return clip(finding.title or finding.id, _MAX_TITLE).rstrip(".")


def manual_section(finding_id: str) -> str:
    """Where the manual gives the finding's cause, its fix in each framework, and its risks."""
    return f"docs/findings.md#{finding_id}"


def gain(summary: Summary, finding: Finding) -> str:
    """Empty where no time can be put on the finding."""
    return as_ms(summary.per_step(finding.lost_ms)) + per_unit(summary) if finding.lost_ms > 0 else ""


def share(summary: Summary, finding: Finding) -> str:
    if not (finding.lost_ms > 0 and finding.lost_pct):
        return ""
    lost_pct, is_rare = finding.lost_pct, "rare_ms" in finding.evidence
    if (step_ms := summary.unprofiled.step_ms) and not is_rare:
        lost_pct = 100 * (summary.per_step(finding.lost_ms) or 0) / step_ms
    if summary.window_ms is None:
        whole = "kernel time"
    elif is_rare:
        whole = "the mean step"
    elif summary.unit == "step":
        whole = headline_span(summary)
    else:
        whole = "the time"
    return f"{lost_pct:.{0 if lost_pct >= 1 else 1}f}% of {whole}"


def gain_and_share(summary: Summary, finding: Finding) -> str:
    return ", ".join(text for text in (gain(summary, finding), share(summary, finding)) if text)


def _doubt(summary: Summary) -> str | None:
    """Why a run with no findings can't be called healthy."""
    if summary.window_ms is None:
        return " in what ncu measured, but it sees no idle time, copies or input stalls"
    if (busy_pct := headline_figures(summary).gpu_busy_pct) is None:
        return " in the CPU times, but no GPU activity was recorded"
    if summary.ranks and summary.ranks.missing:
        return " on the ranks that reported, but some are missing"
    if busy_pct < _BUSY_ENOUGH_PCT:
        return f", though the GPU is busy only {busy_pct:.0f}% of {headline_span(summary)}"
    return None


def _merit(summary: Summary) -> str | None:
    """What shows that a busy GPU does its work well."""
    mfu_pct, headline = summary.compute.mfu_pct, headline_figures(summary)
    if mfu_pct is not None and mfu_pct >= _GOOD_MFU_PCT:
        return f"the MFU is {as_pct(mfu_pct)}"
    if mfu_pct is None and (headline.tensor_active_pct or 0) >= _GOOD_MFU_PCT:
        return f"its tensor cores are active {as_pct(headline.tensor_active_pct)} of the time"
    kernels_pct = sum(row.ms * (row.peak_pct or 0) for row in summary.operators) / (summary.gpu.kernel_ms or math.inf)
    if (roofline_pct := kernels_pct * (headline.gpu_busy_pct or 0) / 100) >= _NEAR_ROOFLINE_PCT:
        return f"its operators reach {roofline_pct:.0f}% of their roofline"
    return None


def pieces(text: str) -> list[tuple[str, bool]]:
    """A sentence cut at its backticks, and whether each piece is code. A backtick with no partner stays."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(re.split(r"`([^`]+)`", text)) if piece]
