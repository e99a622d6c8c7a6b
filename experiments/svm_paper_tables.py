"""Tables 1 to 3 of "Differentially Private Image Classification Using Support Vector Machine and
Differential Privacy" (2019), beside the published numbers, as Markdown.

python experiments/svm_paper_tables.py [FOLDER_OF_MNIST_IDX_FILES] [--rows N] [--fits N]
"""

import argparse
import math
import warnings

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import train_test_split

from jaxpriv.svm import NoisyPixelSVC
from jaxpriv.svm.inputs import KERNELS
from jaxpriv.svm.tasks import load_images

LN2 = math.log(2)
# Linear and RBF. Table 1 is the rows for no noise and ln 2, but has 97.8 for the first number.
PUBLISHED = {
    math.inf: (98.1, 98.6),
    0.01: (1.57, 7.78),
    0.1: (37.6, 43.9),
    LN2: (97.2, 98.3),
    5: (97.8, 98.5),
    8: (98.1, 98.6),
    10: (98.1, 98.6),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="Default: the 8×8 digits, split 80/20.")
    parser.add_argument("--rows", type=int, default=4_000, help="Training rows; 60000 takes hours.")
    parser.add_argument("--test-rows", type=int, default=2_000)
    parser.add_argument("--fits", type=int, default=1)
    options = parser.parse_args()
    if options.data:
        task, white = load_images(options.data), 1
        rows, labels = task.train_inputs.reshape(-1, 784) / 255, task.train_labels
        test_rows, truth = task.test_inputs.reshape(-1, 784) / 255, task.test_labels
    else:
        parts = train_test_split(*load_digits(return_X_y=True), test_size=0.2, random_state=0)
        (rows, test_rows, labels, truth), white = parts, 16
    rows, labels = rows[: options.rows], labels[: options.rows]
    test_rows, truth = test_rows[: options.test_rows], truth[: options.test_rows]
    warnings.filterwarnings("ignore", ".*per pixel")  # The table shows the true ε.

    print("| ε | True ε per image | Linear | RBF | Published linear | Published RBF |")
    print("| --- " * 6 + "|")
    matrices = {}
    for per, epsilon in [("pixel", each) for each in PUBLISHED] + [("image", LN2), ("image", 10)]:
        means = []
        for kernel in KERNELS:
            model = NoisyPixelSVC(
                epsilon, per=per, kernel=kernel, classes=range(10), bounds=(0, white)
            )
            guesses = [model.fit(rows, labels).predict(test_rows) for _ in range(options.fits)]
            means.append(f"{100 * np.mean(np.equal(guesses, truth)):.1f}")
            if per == "pixel" and epsilon in (math.inf, LN2):
                name = f"{kernel}, ε = {epsilon:.3g} per pixel, {model.epsilon_:.0f} per image"
                matrices[name] = confusion_matrix(truth, guesses[0])
        published = PUBLISHED[epsilon] if per == "pixel" else ("", "")
        cells = f"{epsilon:.3g} per {per}", f"{model.epsilon_:.5g}", *means, *map(str, published)
        print("|", " | ".join(cells), "|", flush=True)
    for name, matrix in matrices.items():
        print(f"\nTable 2, {name}: {len(truth) - np.trace(matrix)} errors\n```\n{matrix}\n```")


if __name__ == "__main__":
    main()
