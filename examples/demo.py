"""`make demo`: train the small transformer with the callback. With no GPU, also show what a GPU's summary holds."""

from __future__ import annotations

from pathlib import Path

import torch
import train_lightning

import stepsight

train_lightning.main()
if not torch.cuda.is_available():
    print("\nThis machine has no GPU, so the summary above has host times only.")
    print("The next one is of a recorded capture, not of this run: the same example at full size on an H100.\n")
    print(stepsight.summarize(Path(__file__).with_name("recorded-h100.sqlite.xz")))
