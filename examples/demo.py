"""`make demo`: train the small transformer with the callback. With no GPU, also show a real model's diagnosis."""

from __future__ import annotations

from pathlib import Path

import torch
import train_lightning

import stepsight

train_lightning.main()
if not torch.cuda.is_available():
    print("\nThis machine has no GPU, so the summary above has host times only.")
    print("The next one is of a recorded capture, not of this run: a GPT-2 as a tutorial writes it, on an H100.\n")
    print(stepsight.summarize(Path(__file__).with_name("recorded-gpt.pt.trace.json.xz")))
    print("\ndocs/scoreboard.md has what each of those fixes really won, under `gpt`.")
