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

from jaxpriv._checkpoints import Checkpoints

STAGES = ("encoder", "defence", "model")
DIGITS = ["--defence", "both", "--epochs", "2"]

Save = tuple[int, int, bool]


def start(arguments: list[str], run: Path, hosts: int) -> list[subprocess.Popen]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [Path(sys.executable).with_name("jaxpriv"), "train", *arguments, "--out", run]
    command += ["--checkpoint-every", "0", "--coordinator", address, "--hosts", str(hosts)]
    with run.with_suffix(".log").open("w") as log:
        output = {"stdout": log, "stderr": log}
        return [subprocess.Popen([*command, "--host-id", str(i)], **output) for i in range(hosts)]


def finish(arguments: list[str], run: Path, hosts: int) -> None:
    if any([process.wait() for process in start(arguments, run, hosts)]):  # noqa: C419
        sys.exit(run.with_suffix(".log").read_text())


def saves(run: Path) -> set[Save]:
    """The stage and step of every save that has begun, and whether it is whole."""
    return {
        (number, int(path.name.partition(".")[0]), path.name.isdecimal())
        for number, stage in enumerate(STAGES)
        for path in run.glob(f"checkpoints/{stage}/[0-9]*")
    }


def moments(ends: list[Save], kills: int) -> list[tuple[Save, float]]:
    """Marks with delays: within each stage, at its end, and in the model's save and the audit."""
    draw = random.Random(0)
    between = [(end, draw.uniform(0, 1)) for end in ends] + [((*ends[-1][:2], False), 0.0)]
    within = []
    for _ in range(kills - len(between)):
        stage, last, _ = draw.choice(ends[:-1])
        within.append(((stage, draw.randint(1, last), False), draw.uniform(0, 0.15)))
    return sorted(between + within)


def kill_at(mark: Save, delay: float, arguments: list[str], run: Path, hosts: int) -> None:
    before, processes = saves(run), start(arguments, run, hosts)

    def is_reached() -> bool:
        if (len(STAGES) - 1, 0, True) in before:  # Only the audit is left, which saves nothing.
            return "Training the defence" in run.with_suffix(".log").read_text()
        return any(save >= mark for save in saves(run) - before)

    while not is_reached():
        if processes[0].poll() is not None:
            sys.exit(f"The run ended unkilled:\n{run.with_suffix('.log').read_text()}")
        time.sleep(0.005)
    deadline = time.monotonic() + delay
    # A delay does not run on into the next stage's saves.
    while time.monotonic() < deadline and all(save[0] <= mark[0] for save in saves(run)):
        time.sleep(0.005)
    for process in processes:
        process.kill()
        process.wait()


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
            kill_at(mark, delay, options.train, killed, options.hosts)
            stage, step, is_whole = max(saves(killed))
            print(f"Killed {'after' if is_whole else 'during'} the save of {STAGES[stage]} {step}.")
        finish(options.train, killed, options.hosts)
        pairs = list(zip(results(straight), results(killed), strict=True))
    same = sum(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)
    print(f"{same} of {len(pairs)} arrays have the same bits.")
    sys.exit(same != len(pairs))


if __name__ == "__main__":
    main()
