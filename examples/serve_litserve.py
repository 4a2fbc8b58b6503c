"""A LitServe server. `predict` runs in worker processes, and each records its own window.

python examples/serve_litserve.py
curl localhost:8000/predict -H 'content-type: application/json' -d '{"input": [1, 2, 3, 4]}'
"""

import argparse
from typing import Any

import litserve
import torch

import stepsight


class Classifier(litserve.LitAPI):
    def setup(self, device: str) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.GELU(), torch.nn.Linear(512, 3)).to(device)

    def decode_request(self, request: dict[str, Any]) -> list[float]:
        return request["input"]

    @stepsight.profiled(skip=10, count=20, trackers=["wandb"])
    def predict(self, features: list[float]) -> int:
        with stepsight.annotate("to_device"):
            batch = torch.tensor([features], dtype=torch.float32, device=self.device)
        with stepsight.annotate("forward"), torch.inference_mode():
            return int(self.model(batch).argmax())

    def encode_response(self, label: int) -> dict[str, int]:
        return {"label": label}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    server = litserve.LitServer(Classifier(), devices=1, workers_per_device=options.workers)
    server.run(host="127.0.0.1", port=options.port, num_api_servers=1, generate_client_file=False)
