import pytest
import torch

HAS_GPU = torch.cuda.is_available()  # Asked before any other test hides the GPU from this process.


@pytest.fixture(autouse=True)
def gpu():
    if not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch. There, run: pytest tests/gpu")
