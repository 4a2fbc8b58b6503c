"""Whether some summaries are of different ranks in one window of one job."""

from __future__ import annotations

from pathlib import Path

from stepsight.analysis.ranks.capture import ASSUMED
from stepsight.errors import StepsightError
from stepsight.summary import Summary


def check_one_job(parts: dict[Path, Summary]) -> None:
    owners: dict[int, Path] = {}
    sizes: dict[int, Path] = {}
    stages: dict[str, Path] = {}
    spans: dict[Path, range] = {}
    for file, summary in sorted(parts.items()):
        if summary.ranks is None or not summary.ranks.rows or ASSUMED in summary.notes:
            other = next(each for each in sorted(parts) if each != file)
            raise StepsightError(
                f"{file}: its rank is unknown, and {other} is a timeline too. Only different ranks of one job can be "
                "merged: give captures of one rank each, with the rank in their names, as in trace-rank3.json. "
                "For two runs, use `stepsight compare`."
            )
        for row in summary.ranks.rows:
            if (other := owners.setdefault(row.rank, file)) != file:
                raise StepsightError(
                    f"{file}: it holds rank {row.rank}, and so does {other}. Give each rank once. For two runs or "
                    "windows, use `stepsight compare`."
                )
        if summary.ranks.world_size:
            sizes.setdefault(summary.ranks.world_size, file)
        if summary.steps.stage:
            stages.setdefault(summary.steps.stage, file)
        if summary.steps.first is not None and summary.steps.count:
            spans[file] = range(summary.steps.first, summary.steps.first + summary.steps.count)
    for found, what in ((sizes, "a job of {} ranks"), (stages, "the stage {}")):
        if len(found) > 1:
            (one, file), (another, other) = list(found.items())[:2]
            raise StepsightError(
                f"{file}: it is from {what.format(one)}, and {other} from {what.format(another)}. "
                "Give the ranks of one window."
            )
    if spans:
        early, late = min(spans, key=lambda each: spans[each].stop), max(spans, key=lambda each: spans[each].start)
        if spans[early].stop <= spans[late].start:
            raise StepsightError(
                f"{early}: it ends at step {spans[early][-1]}, and {late} begins at step {spans[late].start}. "
                "Give the ranks of one window."
            )
