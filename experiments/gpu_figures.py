"""Takes every GPU figure of the docs on one Hopper card, and checks the product there.

    PYTHONPATH=. python experiments/gpu_figures.py [PART ...] [--celeba FOLDER] [--vgg FILE]

A PART is the start of a name, such as `check`, `time clip` or `run`. Each is a process. They all
check and compile at once, and then have the machine in turn. A figure is saved as it comes, and a
case that fails costs no other. With `JAX_PLATFORMS=cpu` it rehearses on small inputs.
"""

import argparse
import importlib
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from gpu import card, turns


def steps(name: str, *arguments: Any) -> turns.Steps:
    """Imports in the part's own process, since this one must not open the card."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"gpu.{module}"), function)(*arguments)


def all_parts(celeba: Path | None, vgg: str) -> dict[str, turns.Part]:
    from jaxpriv.bench._cases import LOSSES

    parts: dict[str, tuple] = {f"check {loss}": ("losses.checks", loss) for loss in LOSSES}
    parts |= {f"time {loss}": ("losses.times", loss) for loss in LOSSES}
    parts |= {f"encoding {size}": ("encoders.encoding", size) for size in (112, 224)}
    parts["huge batch"] = ("losses.huge_batch",)
    parts["training"] = ("encoders.training",)
    parts["torch training"] = ("encoders.torch_training",)
    for defence in ("certified", "erase"):
        parts[f"run features {defence}"] = "commands.on_features", defence
        if celeba:
            parts[f"run faces {defence}"] = "commands.on_faces", defence, celeba.resolve()
    if celeba:
        parts["run paper"] = "commands.paper", celeba.resolve()
        parts["run gan"] = "commands.gan", celeba.resolve(), vgg
    return {name: partial(steps, *call) for name, call in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""])
    parser.add_argument("--celeba", type=Path, help="All or part of the official download.")
    parser.add_argument("--vgg", default="timm/vgg19.tv_in1k", help="Or a file's absolute path.")
    parser.add_argument("--out", type=Path, default=Path("gpu_figures.jsonl"))
    parser.add_argument("--preparation", type=float, default=900, help="Its limit in seconds.")
    parser.add_argument("--turn", type=float, default=120, help="Its limit in seconds.")
    options = parser.parse_args()
    parts = all_parts(options.celeba, options.vgg)
    parts = {name: parts[name] for each in options.parts for name in parts if name.startswith(each)}
    if not parts:
        parser.error("No part has such a name.")
    print("Rehearsing on the CPU." if card.REHEARSAL else "On the card.", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(JAXPRIV_CACHE=cache, JAX_COMPILATION_CACHE_DIR=f"{cache}/compiled")
        sys.exit(not turns.run(parts, options.out, options.preparation, options.turn))


if __name__ == "__main__":
    main()
