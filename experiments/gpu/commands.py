"""Whole commands on the card, with the same on the CPU beside them."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import product_timing

from gpu.card import REHEARSAL
from gpu.turns import Figure, Steps

ON_FACES = "--target Male --private Young --max-leak 0.7"


class Shell:
    """Runs `jaxpriv` in a folder of its own, on the card or on the CPU."""

    def __init__(self) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)

    def python(self, *arguments: str, on_cpu: bool = False) -> float:
        environment = os.environ | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        start = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=environment, capture_output=True
        )
        if ended.returncode:
            print(ended.stdout.decode()[-2000:], ended.stderr.decode()[-4000:], file=sys.stderr)
            raise RuntimeError(f"status {ended.returncode}: {ended.stderr.decode()[-300:]}")
        return time.perf_counter() - start

    def jaxpriv(self, line: str, on_cpu: bool = False) -> float:
        main = "from jaxpriv.cli import main; main()"
        return self.python("-c", main, *line.split(), on_cpu=on_cpu)

    def train(self, options: str, out: str = "run", on_cpu: bool = False) -> Figure:
        seconds = self.jaxpriv(f"train {options} --out {out}", on_cpu)
        return {"seconds": seconds} | self.audited(out)

    def audited(self, out: str) -> Figure:
        audit = json.loads((self.folder / out / "audit.json").read_text())
        figure = {f"leak of {name}": each["leak"] for name, each in audit["private"].items()}
        return figure | {name: each["accuracy"] for name, each in audit["target"].items()}

    def encode(self, inputs: str) -> Figure:
        for name in ("card", "cpu"):
            self.jaxpriv(f"encode run {inputs} --keep-order --out {name}.npy", name == "cpu")
        return self.agreement("card", "cpu")

    def export(self, kind: str, inputs: str) -> Figure:
        """Exports from the card, and runs the client on the CPU."""
        self.jaxpriv(f"export run --format {kind} --out {kind}")
        key = [str(path) for path in self.folder.glob("run/*.key")]
        self.python(f"{kind}/client/part.py", inputs, f"{kind}.npy", *key, on_cpu=True)
        return self.agreement("card", kind)

    def agreement(self, *names: str) -> Figure:
        """A row of a finite code may differ whole, if its draw lies on a border."""
        first, second = (np.load(self.folder / f"{name}.npy") for name in names)
        gaps = np.abs(first[: len(second)] - second).max(axis=1) / (first.std() or 1)
        apart = int(np.sum(~(gaps < 1e-2)))
        figure = {"rows": len(gaps), "apart": apart, "median gap": float(np.median(gaps))}
        return figure | {"passed": apart <= len(gaps) / 500}


def _run_and_share(name: str, shell: Shell, options: str, inputs: str, rows: Any) -> Steps:
    yield {"run": name}, functools.partial(shell.train, options)
    yield {"run": name, "step": "encode"}, functools.partial(shell.encode, inputs)
    for kind in ("jax", "onnx"):
        yield {"run": name, "step": kind}, lambda kind=kind: shell.export(kind, rows())


def on_features(defence: str) -> Steps:
    shell = Shell()
    product_timing.make_inputs(shell.folder, 1)
    options = f"--features x.npy --labels x.csv {product_timing.ROLES} --defence {defence}"
    name = f"features, {defence}"
    yield from _run_and_share(name, shell, options, "x.npy", lambda: "x.npy")
    yield {"run": f"{name}, on the CPU"}, functools.partial(shell.train, options, "other", True)


def on_faces(defence: str, data: Path) -> Steps:
    shell, photos = Shell(), data / "img_align_celeba.zip"

    def pixels() -> str:
        from jaxpriv import load_images, load_model

        size = load_model(shell.folder / "run").input_shape[0]
        faces = load_images(data, targets=["Male"], private=["Young"], size=size)
        np.save(shell.folder / "pixels.npy", faces.inputs[:1000])
        return "pixels.npy"

    options = f"--data {data} {ON_FACES} --defence {defence}" + " --epochs 1" * REHEARSAL
    yield from _run_and_share(f"faces, {defence}", shell, options, str(photos), pixels)


def paper(data: Path) -> Steps:
    options = f"--data {data} --target Male --private Young --preset paper --defence both"
    options += " --epochs 1 --size 16" * REHEARSAL
    yield {"run": "--preset paper"}, functools.partial(Shell().train, options)


def gan(data: Path, vgg: str) -> Steps:
    """Redraws the faces from their own 8 × 8 thumbnails, of which any decoder makes something."""
    import pandas as pd

    from jaxpriv import load_images

    shell = Shell()
    faces = load_images(data, targets=["Male"], private=["Young"], size=8)
    np.save(shell.folder / "x.npy", faces.inputs.reshape(len(faces.inputs), -1).astype(np.float32))
    table = pd.read_csv(data / "list_attr_celeba.txt", sep=r"\s+", skiprows=1).sort_index()
    table.to_csv(shell.folder / "x.csv", index_label="file")

    def attack() -> Figure:
        seconds = shell.jaxpriv(
            f"audit x.npy --labels x.csv --private Young --images {data}/img_align_celeba.zip "
            f"--decoder paper --vgg {vgg} --out audit" + " --size 8 --decoder-epochs 1" * REHEARSAL
        )
        found = json.loads((shell.folder / "audit/audit.json").read_text())["reconstruction"]
        return {"seconds": seconds, "decoders": found["decoders"]}

    yield {"run": "GAN attack"}, attack
