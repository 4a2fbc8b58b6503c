"""`make demo`: train the small transformer with the callback. With no GPU, also show a real model's diagnosis."""

from __future__ import annotations

from pathlib import Path

import torch
import train_lightning

import stepsight

train_lightning.main()
if not torch.cuda.is_available():
    print("\nThis machine has no GPU, so the summary above has CPU times only.")
    print("The next one is of a recorded capture, not of this run: the tutorial's GPT-2 in bf16, on an H200.\n")
    print(stepsight.summarize(Path(__file__).with_name("recorded-gpt.pt.trace.json.xz")))
    print("\ndocs/tutorial.md applies those fixes, and shows what each really won.")
