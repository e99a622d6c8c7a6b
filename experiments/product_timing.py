"""Every command and public function, on a small input and on one ten times as large.

    python experiments/product_timing.py [NAME ...]

Each is a fresh process, so its time includes imports and compilation. The caches of compiled
programs and decoded images start empty for each. The inputs are made here: JPEGs of
120 × 90 pixels, and features of 384 columns. NAME picks rows by a part of their title.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

IMAGES, FEATURES, EMBEDDINGS = 600, 5000, 1500
ROLES = "--target kept --private secret --group person"
LOSSES = """
import jax, numpy as np
from jaxpriv import losses as l
x, y = np.load("z.npy"), np.arange({rows}) % 7
for loss in (
    lambda z: l.nt_xent(z[::2], z[1::2]), lambda z: l.supcon(z, y), lambda z: l.unicon(z, y),
    lambda z: l.private_supcon(z, y, y % 2), lambda z: l.private_unicon(z, y, y % 2),
    lambda z: l.hsic(x, z), lambda z: l.squared_distance_correlation(x, z),
    lambda z: l.info_nce(z, x), lambda z: l.clip(z, x), lambda z: l.siglip(z, x),
):
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(x))
"""
CKA = """
from jaxpriv import losses
losses.hsic(x, losses.standardize(x**2), kernel="linear", normalized=True).block_until_ready()
"""
LOAD = "import numpy as np, pandas as pd; x, t = np.load('x.npy'), pd.read_csv('x.csv')\n"
TRANSFORMER = """
import jaxpriv
jaxpriv.KIND().fit_transform(x, t.kept, private=t.secret, groups=t.person)
"""
SVM = """
from jaxpriv.svm import PrivateSVC
PrivateSVC(delta=DELTA, classes=[0, 1], bounds=(-5, 5)).fit(x, t.kept, t.person).predict(x)
"""
CLIENT = """
import runpy, sys
sys.argv = ["part.py", "photos", "client.npy", "a/secret.key"]
runpy.run_path("onnx/client/part.py", run_name="__main__")
"""
ON_PHOTOS = f"--data photos --labels photos.csv {ROLES} --max-leak 0.9"
ON_FEATURES = f"--features x.npy --labels x.csv {ROLES}"
# A title, the rows of the small input, and a command line or a program.
JOBS = [
    ("prepare", IMAGES, "prepare photos --labels photos.csv --out prepared"),
    ("train, 2 epochs", IMAGES, f"train {ON_PHOTOS} --epochs 2 --out a"),
    ("train, DINOv2", IMAGES, f"train {ON_PHOTOS} --init facebook/dinov2-small --out d"),
    ("encode one photo", IMAGES, "encode a photos/0.jpg --out one.npy"),
    ("encode images", IMAGES, "encode a photos --out a.npy"),
    ("export", IMAGES, "export a --out parts"),
    ("export to ONNX", IMAGES, "export a --format onnx --out onnx"),
    ("the ONNX client", IMAGES, CLIENT),
    ("svm", IMAGES, "svm --data photos --labels photos.csv --target kept --classes 0,1"),
    ("train --features", FEATURES, f"train {ON_FEATURES} --out b"),
    ("encode features", FEATURES, "encode b x.npy --out b.npy"),
    ("classify", FEATURES, "classify b b.npy --out b.csv"),
    ("train --defence erase", FEATURES, f"train {ON_FEATURES} --defence erase --out e"),
    ("encode, erased", FEATURES, "encode e x.npy --out e.npy"),
    ("audit", FEATURES, f"audit x.npy --labels x.csv {ROLES} --out audit"),
    (
        "svm --features",
        FEATURES,
        "svm --features x.npy --labels x.csv --target kept --group person --classes 0,1 --out s",
    ),
    ("CertifiedTemplates", FEATURES, LOAD + TRANSFORMER.replace("KIND", "CertifiedTemplates")),
    ("ErasedTemplates", FEATURES, LOAD + TRANSFORMER.replace("KIND", "ErasedTemplates")),
    ("PrivateSVC", FEATURES, LOAD + SVM.replace("DELTA", "1e-5")),
    ("PrivateSVC, pure ε", FEATURES, LOAD + SVM.replace("DELTA", "0")),
    ("standardize and linear CKA", FEATURES, LOAD + CKA),
    ("All ten losses, with gradients", EMBEDDINGS, LOSSES),
    ("bench, one loss", EMBEDDINGS, "bench --loss supcon --size {rows} --no-steps"),
]


def make_inputs(folder: Path, scale: int) -> None:
    rng = np.random.default_rng(0)

    def labels(rows: int) -> pd.DataFrame:
        person = np.arange(rows) // 3
        secret = rng.integers(2, size=rows)[person]
        return pd.DataFrame(
            {"kept": rng.integers(2, size=rows), "secret": secret, "person": person}
        )

    table = labels(scale * FEATURES)
    signal = table[["kept", "secret"]].to_numpy() @ rng.normal(0, 0.2, (2, 384))
    np.save(folder / "x.npy", (signal + rng.normal(size=signal.shape)).astype(np.float32))
    table.to_csv(folder / "x.csv", index=False)
    np.save(folder / "z.npy", rng.standard_normal((scale * EMBEDDINGS, 96), np.float32))

    (folder / "photos").mkdir()
    table = labels(scale * IMAGES).rename(index="{}.jpg".format)
    for name, kept, secret, _ in table.itertuples():
        pixels = rng.integers(180, size=(9, 12, 3)) + np.array([70 * kept, 70 * secret, 0])
        Image.fromarray(pixels.astype(np.uint8)).resize((120, 90)).save(folder / "photos" / name)
    table.to_csv(folder / "photos.csv", index_label="file")


class Cost(NamedTuple):
    seconds: float
    core_seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.1f} GB"


def measure(job: str, folder: Path, **variables: str) -> Cost:
    """``variables`` are added to the process's environment."""
    main = "from jaxpriv.cli import main; main()"
    command = [sys.executable, "-c", *([job] if "\n" in job else [main, *job.split()])]
    with (folder / "log").open("w+") as log, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAXPRIV_CACHE": cache} | variables
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise RuntimeError((folder / "log").read_text())
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {scale: Path(scratch, str(scale)) for scale in (1, 10)}
        for scale, folder in folders.items():
            folder.mkdir()
            # A child's peak memory starts from its parent's, so this process must stay small.
            with ProcessPoolExecutor(1) as process:
                process.submit(make_inputs, folder, scale).result()
        for title, rows, job in JOBS:
            if any(name in title for name in sys.argv[1:] or [""]):
                costs = (measure(job.format(rows=s * rows), f) for s, f in folders.items())
                print(f"| {title} | {rows:,} | {' | '.join(map(str, costs))} |", flush=True)
