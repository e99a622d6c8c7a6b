"""Times the train steps beside the same steps in eager PyTorch, on the CPU and in float32.

    python experiments/training_against_torch.py [--encoders small resnet18 ...] [--sides 64 128]

Our encoder steps include drawing the batch and both augmentations. PyTorch's get ready views, in
the channels-last format. Both run in one process, under the same memory allocator.
"""

import argparse
from typing import get_args

import torch
import torch_training

from jaxpriv._distributed.process import keep_scratch_memory
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.bench._timing import BATCHES, time_calls, time_stage
from jaxpriv.config import Architecture, PaperDefence, preset


def report(name: str, ours: float, theirs: float) -> None:
    times = f"ours {1e3 * ours:8.2f} ms  PyTorch {1e3 * theirs:8.2f} ms"
    print(f"{name:24} {times}  {theirs / ours:5.2f}x", flush=True)


def compare_encoder(architecture: Architecture, side: int, batch_size: int) -> None:
    config = preset("paper", "both")
    schedule = config.encoder.schedule.replace(batch_size=batch_size)
    encoder = config.encoder.replace(architecture=architecture, image_size=side, schedule=schedule)
    config = config.replace(encoder=encoder)
    ours = time_stage("", synthetic_stage("encoder", config, BATCHES * batch_size))
    step = torch_training.encoder_step(config, "cpu")
    views = torch.randn(2 * batch_size, 3, side, side).contiguous(memory_format=torch.channels_last)
    theirs = time_calls(lambda: step(views), seconds=2)
    report(f"{architecture} at {side} px", ours.median_seconds, theirs.median)


def compare_defence(kind: PaperDefence) -> None:
    config = preset("quick", kind)
    rows = 4 * BATCHES * config.defence.schedule.batch_size
    ours = time_stage("", synthetic_stage("defence", config, rows))
    theirs = time_calls(torch_training.defence_step(config.defence, rows, side=64), seconds=2)
    report(f"defence {kind}", ours.median_seconds, theirs.median)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoders", nargs="*", default=get_args(Architecture)[:-1])
    parser.add_argument("--sides", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--defences", nargs="*", default=get_args(PaperDefence))
    options = parser.parse_args()
    keep_scratch_memory()
    for architecture in options.encoders:
        for side in options.sides:
            compare_encoder(architecture, side, options.batch_size)
    for kind in options.defences:
        compare_defence(kind)


if __name__ == "__main__":
    main()
