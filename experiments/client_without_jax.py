"""Compares an ONNX export, in an environment without JAX, with `encode` and `classify`.

    python -m venv bare && bare/bin/pip install onnxruntime pillow numpy
    python experiments/client_without_jax.py RUN PHOTOS bare/bin/python

RUN is a finished run on images, and PHOTOS a folder.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxpriv


def main(run: Path, photos: Path, python: Path, out: Path) -> None:
    if not subprocess.run([python, "-c", "import jax"], capture_output=True).returncode:
        sys.exit(f"{python} has JAX.")

    def part(name: str, *arguments: Path) -> float:
        start = time.perf_counter()
        subprocess.run([python, out / name / "part.py", *arguments], check=True)
        return time.perf_counter() - start

    def by_file(name: str) -> np.ndarray:
        return np.argsort([Path(f).name for f in pd.read_csv(out / f"{name}.rows.csv")["file"]])

    jaxpriv.export(run, out, "onnx")
    jaxpriv.encode(run, photos, out / "ours.npy")
    jaxpriv.classify(run, out / "ours.npy", out / "ours.csv")
    part("client", photos, out / "bare.npy", run / "secret.key")
    part("server", out / "bare.npy", out / "bare.json")

    ours, bare = (np.load(out / f"{name}.npy")[by_file(name)] for name in ("ours", "bare"))
    labels = pd.read_csv(out / "ours.csv", dtype=str).to_numpy()[by_file("ours")]
    theirs = pd.DataFrame(json.loads((out / "bare.json").read_text())).to_numpy()[by_file("bare")]
    gaps = np.abs(ours - bare).max(axis=1)
    print(f"{len(ours)} templates differ by at most {gaps.max():.1e}; spread {ours.std():.2f}")
    print(f"{(labels != theirs).any(axis=1).sum()} have other labels")
    one = next(photos.iterdir()), out / "one.npy", run / "secret.key"
    print(f"One photo, cold: {statistics.median(part('client', *one) for _ in range(7)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(*map(Path, sys.argv[1:4]), Path(scratch))
