"""Applies each fix to each model, and prints stepsight's predicted gain beside the measured one.

Run it from the repository's root, with the GPU to itself: python -m benchmarks.models --out scoreboard
"""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.models.catalog import MODELS
from benchmarks.models.measure import measure
from benchmarks.models.score import TIMES_FILE, load
from benchmarks.models.table import render


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the times, captures and logs")
    parser.add_argument("--rescore", action="store_true", help="run nothing, and summarize that folder's captures anew")
    parser.add_argument("--tiny", action="store_true", help="a trial at sizes that a CPU can run")
    parser.add_argument("--warm-up-limit", type=float, default=600, help="seconds for all the compiling (default 600)")
    arguments = parser.parse_args()
    if unknown := [model for model in arguments.models if model not in MODELS]:
        parser.error(f"there is no model {unknown[0]}. Choose from {', '.join(MODELS)}.")
    has_run = (arguments.out / TIMES_FILE).exists()
    if arguments.rescore and not has_run:
        parser.error(f"{arguments.out} has no {TIMES_FILE}. Give the --out of an earlier run.")
    if has_run and not arguments.rescore:
        parser.error(f"{arguments.out} holds an earlier run. Add --rescore, or give another folder.")

    models = list(dict.fromkeys(arguments.models or MODELS))
    if not arguments.rescore:
        measure(models, arguments.out.absolute(), arguments.tiny, arguments.warm_up_limit)
    device, outcomes = load(arguments.out)
    outcomes = [outcome for outcome in outcomes if outcome.model in models]
    print(render(device, outcomes))
    return int(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
