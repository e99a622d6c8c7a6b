"""Stores what the installed jaxpriv writes, on synthetic data, for every later one to open.

    python tests/stored/write.py tests/stored/format_N

Run it once for each released format, with that release installed. Format 1 is commit bae6f11's.
"""

import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import safetensors.numpy
from flax import traverse_util
from PIL import Image

from jaxpriv import pipeline
from jaxpriv._models.resnet import ResNet
from jaxpriv.release.transformer import CertifiedTemplates
from jaxpriv.svm import NoisyPixelSVC, PrivateSVC

ROLES = "--labels labels.csv --target size --private secret"
FEATURES = f"train --features features.npy {ROLES}"
RUNS = {
    "certified": f"{FEATURES} --one-row-per-person",
    "limited": f"{FEATURES} --one-row-per-person --max-leak 0.7 --no-rivals",
    "missed": f"{FEATURES} --one-row-per-person --max-leak 0.501 --no-rivals",
    "uncounted": f"{FEATURES} --no-rivals",
    "both": f"{FEATURES} --defence both",
    "attribute": f"{FEATURES} --defence attribute",
    "reconstruction": f"{FEATURES} --defence reconstruction",
    "none": f"{FEATURES} --defence none",
    "images": "train --data images --labels images.csv --target size --private secret --size 8 "
    "--init sparse.safetensors --epochs 0 --defence none --no-report-images",
}
EXPORTED = ("certified", "images")
# Their optimisers' state is most of their size, and "both" holds the same trees.
WITHOUT_STAGES = ("attribute", "reconstruction")


def write_inputs(home, rng):
    size, secret, other = rng.integers(2, size=(3, 6000))
    x = 4.0 * np.column_stack([size, secret, other]) + rng.normal(size=(6000, 3))
    np.save(home / "features.npy", x.astype(np.float16))
    table = pd.DataFrame({"size": np.array(["small", "large"])[size], "secret": secret})
    table.to_csv(home / "labels.csv", index=False)
    (home / "images").mkdir()
    for row in range(80):
        pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., size[row]] += 150
        Image.fromarray(pixels).save(home / f"images/{row:02}.png")
    table[:80].rename(index="{:02}.png".format).to_csv(home / "images.csv", index_label="file")
    return x, size, secret


def write_sparse_encoder(path, rng):
    """Weights that are mostly zero, so that a run of the real encoder packs small."""
    variables = ResNet("small").init(jax.random.key(0), np.zeros((1, 8, 8, 3), np.uint8))
    names = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    tensors = {}
    for (_, *modules, leaf), value in traverse_util.flatten_dict(variables).items():
        value = np.asarray(value)
        if leaf == "kernel":
            value = rng.choice(np.float32([0, -0.5, 0.5]), value.shape, p=[0.98, 0.01, 0.01])
            value = value.transpose(3, 2, 0, 1)
        tensors[".".join([*modules, names.get(leaf, leaf)])] = np.ascontiguousarray(value)
    safetensors.numpy.save_file(tensors, path)


def write_estimators(folder, x, size, secret):
    folder.mkdir()
    pixels, public = x[:400].repeat(12, axis=1), {"classes": [0, 1], "bounds": (-4, 8)}
    fitted = {
        "templates": CertifiedTemplates().fit(x, size, private=secret, groups=range(len(x))),
        "linear": PrivateSVC(**public).fit(x, size),
        "rbf": PrivateSVC(kernel="rbf", n_components=32, **public).fit(x, size),
        "image": PrivateSVC(image_shape=(6, 6), **public).fit(pixels, size[:400]),
        "noisy_pixels": NoisyPixelSVC(100, **public).fit(x[:400], size[:400]),
    }
    for name, estimator in fitted.items():
        rows = (pixels if name == "image" else x)[:200]
        results = estimator.transform(rows) if name == "templates" else estimator.predict(rows)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        np.savez(folder / f"{name}.npz", rows=rows, results=results)


def pack(home, names, archive):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as file:
        for name in names:
            file.add(home / name, name, filter=anonymous)


def main(home, out):
    def jaxpriv(command):
        return subprocess.run(["jaxpriv", *command.split()], cwd=home).returncode

    rng = np.random.default_rng(0)
    write_estimators(home / "estimators", *write_inputs(home, rng))
    write_sparse_encoder(home / "sparse.safetensors", rng)
    np.save(home / "some.npy", np.load(home / "features.npy")[:200])
    inputs = ["features.npy", "some.npy", "labels.csv", "images", "images.csv"]
    pack(home, inputs, out / "inputs.tar.xz")
    assert jaxpriv("svm --epsilon 3 --paper off --out estimators/svm") == 0
    pack(home, ["estimators"], out / "estimators.tar.xz")
    for name, command in RUNS.items():
        folder = home / "runs" / name
        assert jaxpriv(f"{command} --out runs/{name}/run") == (name == "missed")
        if name != "missed":
            source = home / ("images" if name == "images" else "some.npy")
            pipeline.encode(folder / "run", source, folder / "templates.npy")
            pipeline.classify(folder / "run", folder / "templates.npy", folder / "predictions.csv")
        if name in EXPORTED:
            pipeline.export(folder / "run", folder / "parts")
        if name in WITHOUT_STAGES:
            shutil.rmtree(folder / "run/checkpoints/defence")
        pack(home, [f"runs/{name}"], out / f"{name}.tar.xz")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Path(sys.argv[1]))
