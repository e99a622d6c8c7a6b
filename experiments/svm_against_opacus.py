"""Time, memory and accuracy of an MNIST fit: PrivateSVC against Opacus, at ε = ln 2, δ = 1e-5.

python experiments/svm_against_opacus.py FOLDER_OF_IDX_FILES

Each route runs in a process of its own. Its time covers features, calibration and training, but
not imports, reading the files or scoring. Opacus gets ghost clipping where that is faster, batches
gathered at one stroke, its fast noise that is not cryptographic, and the features' exact mean at
no cost in ε. Its settings were chosen with --validation, as ours were.
"""

import argparse
import math
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxpriv.svm import PrivateSVC
from jaxpriv.svm._image_features import image_features
from jaxpriv.svm.tasks import load_images

EPSILON, DELTA = math.log(2), 1e-5
Predict = Callable[[np.ndarray], np.ndarray]


class Settings(NamedTuple):
    epochs: int
    batch: int
    rate: float
    clip: float


ROUTES = {
    "PrivateSVC": None,
    "Opacus, our features, short": Settings(10, 4096, 80.0, 0.3),
    "Opacus, our features": Settings(40, 8192, 80.0, 0.1),
    "Opacus, tanh CNN": Settings(10, 1024, 2.0, 0.1),
}


def fit_ours(images: np.ndarray, labels: np.ndarray) -> Predict:
    model = PrivateSVC(EPSILON, DELTA, classes=range(10), bounds=(0, 255), image_shape=(28, 28))
    model.fit(images.reshape(len(images), -1), labels)
    return lambda new: model.predict(new.reshape(len(new), -1))


def fit_opacus(images: np.ndarray, labels: np.ndarray, settings: Settings, cnn: bool) -> Predict:
    import torch
    from opacus import PrivacyEngine
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    def describe(batch: np.ndarray) -> np.ndarray:
        scaled = batch.astype(np.float32) / 255
        return (
            (scaled.transpose(0, 3, 1, 2) - 0.13) / 0.31 if cnn else image_features(scaled, False)
        )

    rows = torch.from_numpy(describe(images))
    mean = 0 if cnn else rows.mean(dim=0)

    def prepare(batch: Any) -> Any:
        return batch if cnn else nn.functional.normalize(batch - mean)

    rows, targets = prepare(rows), torch.from_numpy(labels)
    if cnn:  # The network of Papernot et al. (2021), as Tramèr and Boneh (2021) train it.
        network = nn.Sequential(
            *(nn.Conv2d(1, 16, 8, 2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
            *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
            *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
        )
    else:
        network = nn.Linear(rows.shape[1], 10, bias=False)
    loss: Any = nn.CrossEntropyLoss()
    private, optimizer, *ghost_loss, loader = PrivacyEngine().make_private_with_epsilon(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), settings.rate, momentum=0.9),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(rows, targets), settings.batch),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=settings.epochs,
        max_grad_norm=settings.clip,
        grad_sample_mode="hooks" if cnn else "ghost",
    )
    loss = ghost_loss[0] if ghost_loss else loss
    for _ in range(settings.epochs):
        for chosen in map(torch.tensor, loader.batch_sampler):
            optimizer.zero_grad()
            loss(private(rows.index_select(0, chosen)), targets[chosen]).backward()
            optimizer.step()
    network.eval()
    return lambda new: network(prepare(torch.from_numpy(describe(new)))).argmax(dim=1).numpy()


def measure(route: str, data: str, validation: bool, settings: Settings | None) -> None:
    task = load_images(data)
    images, labels = task.train_inputs, task.train_labels
    scored, truth = task.test_inputs, task.test_labels
    if validation:
        kept, held = np.split(np.random.default_rng(0).permutation(len(labels)), [48_000])
        images, labels, scored, truth = images[kept], labels[kept], images[held], labels[held]
    __import__("opacus" if settings else "jaxpriv.svm")
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    if settings is None:
        predict = fit_ours(images, labels)
    else:
        predict = fit_opacus(images, labels, settings, cnn="CNN" in route)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    accuracy = np.mean(predict(scored) == truth)
    print(f"{route:30}{seconds:7.1f} s{peak:6.2f} GB{accuracy:8.2%}  {settings or ''}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--route", choices=ROUTES, help="Run only this one.")
    parser.add_argument("--validation", action="store_true", help="Score held-out training rows.")
    options = parser.parse_args()
    if options.route:
        measure(options.route, options.data, options.validation, ROUTES[options.route])
        return
    for route in ROUTES:
        subprocess.run([sys.executable, *sys.argv, "--route", route], check=True)


if __name__ == "__main__":
    main()
