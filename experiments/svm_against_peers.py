"""PrivateSVC with its defaults on tables and embeddings, against diffprivlib, Opacus and LinearSVC.

python experiments/svm_against_peers.py CELEBA_FOLDER DINOV2.npy FASHION_MNIST_FOLDER
python experiments/svm_against_peers.py --tuning MNIST_FOLDER

Each private figure is the mean test accuracy of five fits. Each peer's settings, and how it scales
the rows by the public bounds, are chosen for each data set on a fifth of the training rows, at no
cost in ε. "Opacus, scaler" also gets the columns' exact means and deviations, so it is not private.
diffprivlib needs scikit-learn below 1.8.
"""

import argparse
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import joblib
import numpy as np
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import LinearSVC
from svm_data import Task, faces, for_judging, for_tuning

from jaxpriv.svm import PrivateSVC

FITS, DELTA = 5, 1e-5
Scaling = Callable[[Task], Task]


def mapped(task: Task, change: Callable[[np.ndarray], np.ndarray]) -> Task:
    return task._replace(x=change(task.x), x_test=change(task.x_test))


def by_bounds(task: Task) -> Task:
    return mapped(task, lambda x: x / np.abs(task.bounds).max(axis=0) / np.sqrt(x.shape[1]))


def to_unit_length(task: Task) -> Task:
    return mapped(by_bounds(task), normalize)


def standardised(task: Task) -> Task:
    return mapped(task, StandardScaler().fit(task.x).transform)


def standardised_to_unit_length(task: Task) -> Task:
    return mapped(standardised(task), normalize)


def ours(task: Task, *, groups: np.ndarray | None = None, **settings: object) -> np.ndarray:
    model = PrivateSVC(classes=task.classes, bounds=task.bounds, **settings)
    return model.fit(task.x, task.y, groups).predict(task.x_test)


def plain(task: Task, c: float) -> np.ndarray:
    return LinearSVC(C=c).fit(task.x, task.y).predict(task.x_test)


def diffprivlib(task: Task, c: float) -> np.ndarray:
    from diffprivlib.models import LogisticRegression

    model = LogisticRegression(epsilon=1.0, data_norm=1.0, C=c)
    return model.fit(task.x, task.y).predict(task.x_test)


@functools.cache
def noise_multiplier(batches: int, epochs: int) -> float:
    from opacus.accountants.utils import get_noise_multiplier

    return get_noise_multiplier(
        target_epsilon=1.0,
        target_delta=DELTA,
        sample_rate=1 / batches,
        epochs=epochs,
        accountant="prv",
        epsilon_tolerance=0.002,
    )


def opacus(task: Task, epochs: int, rate: float, batches: int = 4) -> np.ndarray:
    """DP-SGD with momentum and Poisson batches, on a linear softmax model."""
    import torch
    from opacus import PrivacyEngine
    from torch.utils.data import DataLoader, TensorDataset

    # A constant column of the others' size, so that a bias does not fill the clipped gradient.
    rows, new = (
        torch.tensor(np.pad(x, [(0, 0), (0, 1)], constant_values=0.25), dtype=torch.float32)
        for x in (task.x, task.x_test)
    )
    targets = torch.tensor(task.y)
    network = torch.nn.Linear(rows.shape[1], len(task.classes), bias=False)
    torch.nn.init.zeros_(network.weight)
    private, optimizer, loss, _ = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), rate, momentum=0.9),
        criterion=torch.nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(rows, targets), -(-len(rows) // batches)),
        noise_multiplier=noise_multiplier(batches, epochs),
        max_grad_norm=0.5,
        grad_sample_mode="ghost",
    )
    for _ in range(epochs * batches):
        chosen = torch.rand(len(rows)) < 1 / batches
        optimizer.zero_grad()
        loss(private(rows[chosen]), targets[chosen]).backward()
        optimizer.step()
    return (new @ network.weight.T).argmax(dim=1).numpy()


def accuracy(method: Callable[[Task], np.ndarray], task: Task, fits: int = FITS) -> np.ndarray:
    return 100 * np.array([np.mean(method(task) == task.y_test) for _ in range(fits)])


def tuned(method: Callable, scalings: Sequence[Scaling], task: Task, **grid: list) -> np.ndarray:
    """The accuracy of the scaling and settings that do best on held-out training rows."""
    order = np.random.default_rng(0).permutation(len(task.y))
    kept, held = np.split(order, [len(order) * 4 // 5])
    trial = Task(task.x[kept], task.y[kept], task.x[held], task.y[held], task.bounds)
    methods = [
        functools.partial(method, **dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    ]
    scaled = {scaling: scaling(trial) for scaling in scalings}
    candidates = list(itertools.product(methods, scalings))
    is_random = method is not plain
    rounds = [(3 if len(task.y) < 5_000 else 1, 3), (3, 1)] if is_random else [(1, 1)]
    for fits, survivors in rounds:
        candidates.sort(key=lambda c: -accuracy(c[0], scaled[c[1]], fits).mean())
        del candidates[survivors:]
    best, scaling = candidates[0]
    print(f"  {method.__name__}: {scaling.__name__}, {best.keywords}", flush=True)
    return accuracy(best, scaling(task), FITS if is_random else 1)


PUBLIC = by_bounds, to_unit_length
DESCENTS = {"epochs": [10, 50], "rate": [0.3, 1, 3, 10, 30, 100]}
COLUMNS = {
    "LinearSVC": lambda task: tuned(plain, [standardised], task, c=[0.001, 0.01, 0.1, 1]),
    "pure ε = 1": lambda task: accuracy(functools.partial(ours, delta=0), task),
    "diffprivlib": lambda task: tuned(diffprivlib, PUBLIC, task, c=[1e-3, 0.01, 0.1, 1, 10]),
    "ε = 1": lambda task: accuracy(ours, task),
    "Opacus": lambda task: tuned(opacus, PUBLIC, task, **DESCENTS),
    "Opacus, scaler": lambda task: tuned(opacus, [standardised_to_unit_length], task, **DESCENTS),
    "pure ε = 10": lambda task: accuracy(functools.partial(ours, epsilon=10, delta=0), task),
    "ε = 10": lambda task: accuracy(functools.partial(ours, epsilon=10), task),
    "ε = 100": lambda task: accuracy(functools.partial(ours, epsilon=100), task),
}


def spread(scores: Sequence[float]) -> str:
    return f"{np.mean(scores):.1f}" + (f" ± {np.std(scores, ddof=1):.1f}" if scores[1:] else "")


def compare(tasks: dict[str, Task], columns: Sequence[str]) -> None:
    print("Data", "Rows × columns", "Classes", *columns, sep=" | ")
    means = []
    for name, task in tasks.items():
        scores = [COLUMNS[column](task).tolist() for column in columns]
        means.append([np.mean(each) for each in scores])
        shape = "{:,} × {}".format(*task.x.shape)
        print(name, shape, len(task.classes), *map(spread, scores), sep=" | ", flush=True)
    print("Mean", "", "", *np.mean(means, axis=0).round(1), sep=" | ", flush=True)


def on_faces(celeba: Path, features: Path) -> None:
    for column, per_person, settings in (
        ("Male", True, {}),
        ("Male", True, {"delta": 0}),
        ("Male", False, {"delta": 0}),
        ("Blond_Hair", False, {"class_weight": "balanced", "epsilon": np.inf}),
        ("Blond_Hair", False, {}),
        ("Blond_Hair", False, {"class_weight": "balanced"}),
        ("Blond_Hair", True, {"class_weight": "balanced"}),
    ):
        task = faces(celeba, features, column)
        groups = task.groups if per_person else None
        answers = [ours(task, groups=groups, **settings) for _ in range(FITS)]
        right = [100 * np.mean(each == task.y_test) for each in answers]
        balanced = [100 * balanced_accuracy_score(task.y_test, each) for each in answers]
        print(
            f"{column} per {'person' if per_person else 'image'}, {settings}: "
            f"{spread(right)}%, balanced {spread(balanced)}%",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--tuning", action="store_true", help="The sets that chose the defaults.")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--cache", type=Path, help="A folder that keeps the data sets.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    load = joblib.Memory(options.cache, verbose=0).cache(
        for_tuning if options.tuning else for_judging
    )
    compare(load(*options.paths), options.columns)
    if not options.tuning:
        on_faces(*options.paths[:2])


if __name__ == "__main__":
    main()
