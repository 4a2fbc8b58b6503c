"""`accelerate_trackers.py FRONT_END`: an accelerate loop with four trackers, ended right after its last step."""

import json
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker


class FileTracker(GeneralTracker):
    name, requires_logging_directory = "file", False

    def __init__(self):
        super().__init__()
        self.rows = []

    @property
    def tracker(self):
        return self.rows

    def log(self, values, step=None):
        self.rows.append(values)

    def finish(self):
        Path("rows.json").write_text(json.dumps(self.rows))


earlier = Accelerator(cpu=True, log_with="tensorboard", project_dir="boards")
earlier.init_trackers("earlier")
earlier.end_training()

loader = torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=2)
if sys.argv[1] == "profiler":
    import stepsight

    loader = stepsight.Profiler(skip=4, count=3).steps(loader)

accelerator = Accelerator(cpu=True, log_with=["tensorboard", "mlflow", FileTracker(), "wandb"], project_dir="boards")
accelerator.init_trackers("job")
model = torch.nn.Linear(2, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step, batch in enumerate(loader):
    accelerator.backward(loss := model(batch).sum())
    optimizer.step()
    time.sleep(0.4)
    accelerator.log({"loss": loss.item()}, step=step)
accelerator.end_training()
