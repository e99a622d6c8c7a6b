"""Every command and public function, on a small input and on one ten times as large.

    python experiments/product_timing.py [NAME ...]

Each is a fresh process, so its time includes imports and compilation. The caches of compiled
programs and decoded images start empty for each size. The inputs are made here: JPEGs of
120 × 90 pixels, and features of 384 columns. NAME picks rows by a part of their title.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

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
):
    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(x))
"""
LOAD = "import numpy as np, pandas as pd; x, t = np.load('x.npy'), pd.read_csv('x.csv')\n"
TRANSFORMER = """
from jaxpriv.release.transformer import CertifiedTemplates
CertifiedTemplates().fit_transform(x, t.kept, private=t.secret, groups=t.person)
"""
SVM = """
from jaxpriv.svm import PrivateSVC
PrivateSVC(classes=[0, 1], bounds=(-5, 5)).fit(x, t.kept).predict(x)
"""
# A title, the rows of the small input, and a command line or a program.
JOBS = [
    ("prepare", IMAGES, "prepare photos --labels photos.csv --out prepared"),
    (
        "train, 2 epochs",
        IMAGES,
        f"train --data photos --labels photos.csv {ROLES} --epochs 2 --max-leak 0.9 --out a",
    ),
    ("encode images", IMAGES, "encode a photos --out a.npy"),
    ("export", IMAGES, "export a --out parts"),
    ("svm", IMAGES, "svm --data photos --labels photos.csv --target kept --classes 0,1"),
    ("train --features", FEATURES, f"train --features x.npy --labels x.csv {ROLES} --out b"),
    ("encode features", FEATURES, "encode b x.npy --out b.npy"),
    ("classify", FEATURES, "classify b b.npy --out b.csv"),
    ("audit", FEATURES, f"audit x.npy --labels x.csv {ROLES} --out audit"),
    ("CertifiedTemplates", FEATURES, LOAD + TRANSFORMER),
    ("PrivateSVC", FEATURES, LOAD + SVM),
    ("All seven losses, with gradients", EMBEDDINGS, LOSSES),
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


def measure(job: str, folder: Path) -> str:
    command = [sys.executable, "-c", job] if "\n" in job else ["jaxpriv", *job.split()]
    environment = os.environ | {"JAXPRIV_CACHE": str(folder / "cache")}
    with (folder / "log").open("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit((folder / "log").read_text())
    return f"{seconds:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB"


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
                print(f"| {title} | {rows:,} | {' | '.join(costs)} |", flush=True)
