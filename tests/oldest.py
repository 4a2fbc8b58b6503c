"""Run by `make test-oldest`: fails unless the versions that a job imports are the oldest ones."""

import re
from importlib import import_module
from pathlib import Path

PINS = dict(re.findall(r"(?m)^(\S+)==(\S+)", (Path(__file__).parent.parent / "constraints-oldest.txt").read_text()))
PACKAGES = ("lightning", "pytorch-lightning", "transformers", "accelerate", "wandb")

if __name__ == "__main__":
    for name in PACKAGES:
        module = import_module(name.replace("-", "_"))
        print(name, module.__version__, "from", Path(module.__file__).parent)
        assert module.__version__ == PINS[name], f"{name} should be {PINS[name]}"
