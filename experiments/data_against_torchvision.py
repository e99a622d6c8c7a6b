"""Loading CelebA against torchvision's DataLoader: first pass, later epochs, and growth.

    python experiments/data_against_torchvision.py CELEBA_FOLDER [--grow-to 200000]

Both sides read the attribute table and give shuffled uint8 batches of the central 178 pixels,
resized, with two labels. jaxpriv reads the zip as it was downloaded and starts with an empty cache,
so its first pass includes checking every file and writing the cache. torchvision reads the unpacked
folder with persistent workers, and its best number of workers counts. The files are in the page
cache for both, and imports are not timed. Growth repeats the given images under new names, and
needs about 20 kB of temporary disk space an image. Each measurement has a fresh process.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
from PIL import Image

COLUMNS = ("Male", "Young")
ATTRIBUTES, ARCHIVE = "list_attr_celeba.txt", "img_align_celeba.zip"


class Cost(NamedTuple):
    images: int
    first: float
    later: float
    peak_gb: float


def measure(start: float, images: int, epoch: Callable[[int], Iterable[Any]], later: int) -> Cost:
    times = []
    for index in range(1 + later):
        for _ in epoch(index):
            pass
        times.append(time.perf_counter() - start)
        start = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return Cost(images, times[0], statistics.median(times[1:]), peak)


def ours(folder: Path, size: int, batch: int) -> Cost:
    from jaxpriv._training.stages import Batches
    from jaxpriv.data.dataset import load_dataset

    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXPRIV_CACHE"] = cache
        start = time.perf_counter()
        data = load_dataset(folder, columns=COLUMNS, size=size)
        arrays = {"images": data.images} | {name: data.columns[name].codes for name in COLUMNS}
        batches = Batches(arrays, np.arange(len(data.images)), batch, 0)
        steps = batches.per_epoch
        return measure(
            start, len(data.images), lambda e: batches.stream(e * steps, (e + 1) * steps), 3
        )


class Faces:
    """What torchvision's CelebA class does, without its checksums of the full download."""

    def __init__(self, table: Path, folder: Path, transform: Callable) -> None:
        header, *rows = (line.split() for line in table.read_text().splitlines()[1:])
        values = np.array([[int(cell) for cell in row[1:]] for row in rows])
        self.labels = (values[:, [header.index(name) for name in COLUMNS]] + 1) // 2
        self.files = [str(folder / row[0]) for row in rows]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[Any, np.ndarray]:
        return self.transform(Image.open(self.files[row])), self.labels[row]


def peer(table: Path, folder: Path, size: int, batch: int, workers: int) -> Cost:
    from torch.utils.data import DataLoader
    from torchvision import transforms

    start = time.perf_counter()
    steps = [transforms.CenterCrop(178), transforms.Resize(size), transforms.PILToTensor()]
    faces = Faces(table, folder, transforms.Compose(steps))
    loader = DataLoader(
        faces,
        batch,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",  # Its default on Linux; spawning would import torch again.
    )
    return measure(start, len(faces), lambda _: loader, 1)


def repeated(folder: Path, out: Path, count: int) -> Path:
    """A download of ``count`` images; each copy of a person is a new person."""
    out.mkdir()
    for name in (ATTRIBUTES, "identity_CelebA.txt", "list_eval_partition.txt"):
        lines = (folder / name).read_text().splitlines()
        top, rows = ([str(count), lines[1]], lines[2:]) if name == ATTRIBUTES else ([], lines)
        for index in range(count):
            copy, row = divmod(index, len(rows))
            top.append(f"{copy}_{rows[row]}" + (f"{copy:04}" if "identity" in name else ""))
        (out / name).write_text("\n".join(top))
    with zipfile.ZipFile(folder / ARCHIVE) as given, zipfile.ZipFile(out / ARCHIVE, "w") as grown:
        for line in top:
            name = line.split()[0]
            content = given.read(f"img_align_celeba/{name.partition('_')[2]}")
            grown.writestr(f"img_align_celeba/{name}", content)
    return out


def fresh(function: Callable[..., Cost], *arguments: Any) -> Cost:
    os.sync()  # The last measurement's writes must not slow this one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def show(name: str, costs: list[Cost]) -> Cost:
    cost = Cost(costs[0].images, *np.median(costs, axis=0)[1:])
    memory = f", peak {cost.peak_gb:.2f} GB" if name == "jaxpriv" else ""
    print(
        f"{name}, {cost.images:,} images: first pass {cost.first:.2f} s "
        f"({1e6 * cost.first / cost.images:.0f} us an image), later {cost.later:.3f} s{memory}",
        flush=True,
    )
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the official zip and its three text files")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="the median counts")
    parser.add_argument("--grow-to", type=int, default=200_000, help="0 leaves growth out")
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    cores, shape = joblib.cpu_count(), (args.size, args.batch)
    print(f"{cores} cores, {args.size} px, batches of {args.batch}")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.unpack_archive(args.folder / ARCHIVE, scratch)
        files = args.folder / ATTRIBUTES, Path(scratch, "img_align_celeba")
        runs = {"jaxpriv": (ours, args.folder, *shape)}
        runs |= {f"torchvision, {n} workers": (peer, *files, *shape, n) for n in (cores, 2 * cores)}
        rounds = [{name: fresh(*run) for name, run in runs.items()} for _ in range(args.repeats)]
        mine, *peers = (show(name, [costs[name] for costs in rounds]) for name in runs)
        print(
            f"First pass {min(cost.first for cost in peers) / mine.first:.2f}x as fast, "
            f"later epochs {min(cost.later for cost in peers) / mine.later:.1f}x"
        )
        for count in (args.grow_to // 2, args.grow_to) if args.grow_to else ():
            grown = repeated(args.folder, Path(scratch, "grown"), count)
            show("jaxpriv", [fresh(ours, grown, *shape)])
            shutil.rmtree(grown)


if __name__ == "__main__":
    main()
