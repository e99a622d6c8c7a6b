"""What the parts share. Without a GPU they rehearse, on the CPU and on small inputs."""

import os
from collections.abc import Callable
from typing import Any

# JAX and PyTorch share the card, so neither may take it all in advance.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.92")
REHEARSAL = os.environ.get("JAX_PLATFORMS") == "cpu"
DEVICE = "cpu" if REHEARSAL else "cuda"


def time_torch(call: Callable[[], Any], seconds: float = 0.15) -> float:
    import torch

    from jaxpriv.bench._timing import time_calls

    return time_calls(call, lambda _: getattr(torch, DEVICE).synchronize(), seconds).median
