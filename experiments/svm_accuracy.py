"""PrivateSVC's test accuracy with its defaults: the mean and spread of five private fits.

python experiments/svm_accuracy.py FOLDER_OF_IDX_FILES --epsilon 0.693147 3 [--delta 0]
"""

import argparse

import numpy as np

from jaxpriv.svm import PrivateSVC
from jaxpriv.svm.tasks import load_images

VALIDATION_SHARE = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="MNIST or Fashion-MNIST. Default: the digits.")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[np.log(2), 3.0])
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--kernel", default="linear")
    parser.add_argument("--fits", type=int, default=5)
    parser.add_argument("--pixels", action="store_true", help="Leave image_shape out.")
    parser.add_argument(
        "--validation", action="store_true", help="Score a fifth of the training rows instead."
    )
    options = parser.parse_args()
    task = load_images(options.data)
    images, labels = task.train_inputs, task.train_labels
    scored_images, scored_labels = task.test_inputs, task.test_labels
    if options.validation:
        order = np.random.default_rng(0).permutation(len(labels))
        kept, held = np.split(order, [round((1 - VALIDATION_SHARE) * len(order))])
        scored_images, scored_labels = images[held], labels[held]
        images, labels = images[kept], labels[kept]
    rows, scored = images.reshape(len(images), -1), scored_images.reshape(len(scored_images), -1)
    for epsilon in options.epsilon:
        model = PrivateSVC(
            epsilon,
            options.delta,
            kernel=options.kernel,
            classes=range(len(task.classes)),
            bounds=(0, 255),
            image_shape=None if options.pixels else images.shape[1:],
        )
        scores = 100 * np.array(
            [model.fit(rows, labels).score(scored, scored_labels) for _ in range(options.fits)]
        )
        spread = f" ± {scores.std(ddof=1):.2f}" if options.fits > 1 else ""
        print(
            f"{task.benchmark}, ε = {epsilon:.3g}, δ = {options.delta:g}, {model.n_iter_} steps: "
            f"{scores.mean():.2f}{spread}% {scores.round(2).tolist()}",
            flush=True,
        )


if __name__ == "__main__":
    main()
