"""Kills `jaxpriv train` at random moments, and compares its end with a run that was left alone.

    python experiments/pod_kills.py [--kills 20] [--hosts 1] [-- ARGUMENTS OF TRAIN]

A moment is a random delay after a mark, so that a run's start-up does not take most of the kills.
Exits 1 unless every checkpoint and every logged loss has the same bits.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from jaxpriv.runs.checkpoints import Checkpoints

STAGES = ("encoder", "defence", "model")
DIGITS = ["--defence", "both", "--epochs", "2"]


def start(arguments: list[str], run: Path, hosts: int) -> list[subprocess.Popen]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [Path(sys.executable).with_name("jaxpriv"), "train", *arguments, "--out", run]
    command += ["--checkpoint-every", "0", "--coordinator", address, "--hosts", str(hosts)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return [subprocess.Popen([*command, "--host-id", str(i)], **quiet) for i in range(hosts)]


def finish(arguments: list[str], run: Path, hosts: int) -> None:
    if any([process.wait() for process in start(arguments, run, hosts)]):  # noqa: C419
        sys.exit(f"`jaxpriv train {' '.join(arguments)}` failed.")


def saves(run: Path) -> set[tuple[int, int, bool]]:
    """The stage and step of every save that has begun, and whether it is whole."""
    return {
        (number, int(path.name.partition(".")[0]), path.name.isdecimal())
        for number, stage in enumerate(STAGES)
        for path in run.glob(f"checkpoints/{stage}/[0-9]*")
    }


def moments(ends: list[tuple[int, int, bool]], kills: int) -> list[tuple[tuple, float]]:
    """Marks with delays: within each stage, and where one has ended and the next not yet saved."""
    draw = random.Random(0)
    between = [(end, draw.uniform(0, 1)) for end in ends] + [((*ends[-1][:2], False), 0.0)]
    within = []
    for _ in range(kills - len(between)):
        stage, last, _ = draw.choice(ends[:-1])
        within.append(((stage, draw.randint(1, last), False), draw.uniform(0, 0.15)))
    return sorted(between + within)


def results(run: Path) -> list[np.ndarray]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    found = [np.array([(line["step"], line["loss"]) for line in lines])]
    for folder in sorted(run.glob("checkpoints/*")):
        with Checkpoints(folder, read_only=True) as checkpoints:
            found += jax.tree.leaves(checkpoints.restore())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("train", nargs="*", default=DIGITS)
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        straight, killed = Path(folder, "straight"), Path(folder, "killed")
        finish(options.train, straight, options.hosts)
        for mark, delay in moments(sorted(saves(straight)), options.kills):
            before, processes = saves(killed), start(options.train, killed, options.hosts)
            while not any(save >= mark for save in saves(killed) - before):
                if processes[0].poll() is not None:
                    sys.exit(f"The run ended, with status {processes[0].returncode}, unkilled.")
                time.sleep(0.005)
            time.sleep(delay)
            for process in processes:
                process.kill()
                process.wait()
            stage, step, is_whole = max(saves(killed))
            print(f"Killed {'after' if is_whole else 'during'} the save of {STAGES[stage]} {step}.")
        finish(options.train, killed, options.hosts)
        pairs = list(zip(results(straight), results(killed), strict=True))
    same = sum(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)
    print(f"{same} of {len(pairs)} arrays have the same bits.")
    sys.exit(same != len(pairs))


if __name__ == "__main__":
    main()
