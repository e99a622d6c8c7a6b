"""The audit's strength and speed against scikit-learn's default classifiers.

    python experiments/audit_against_sklearn.py                      # 20,000 x 512, synthetic
    python experiments/audit_against_sklearn.py --scaling            # and a tenth of the rows
    python experiments/audit_against_sklearn.py --features f.npy --labels t.csv --private Young \
        --target Male --group person

The peers get the audit's own five folds, and train on the audit's training and validation rows
together, standardised, with the targets as further columns and the classes balanced. The audit's
time includes compiling, its controls and its intervals. `--peer-folds 1` times the peers on one
fold only and leaves their leak out. `--tuned-peers` gives them a penalty search and early stops.
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from jaxpriv._stats.leak import Cells, estimate_leak
from jaxpriv._stats.splits import FOLDS, combine, relate_rows, split_by_person
from jaxpriv.audit import audit
from jaxpriv.data.dataset import read_labelled_features

PEERS = {
    "logistic regression": LogisticRegression,
    "MLP": MLPClassifier,
    "gradient boosting": HistGradientBoostingClassifier,
}
TUNED_PEERS = PEERS | {
    "logistic regression": partial(
        LogisticRegressionCV, Cs=np.logspace(-4, 0, 5), cv=3, scoring="neg_log_loss"
    ),
    "MLP": partial(MLPClassifier, early_stopping=True),
}


def synthetic(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlated features whose secret has a linear part, a curved part and noise."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((64, columns), np.float32) / 8
    factors = rng.standard_normal((rows, 64), np.float32)
    features = np.maximum(
        factors @ mixing + rng.standard_normal((rows, columns), np.float32) / 2, 0
    )
    secret = factors[:, 0] + factors[:, 1] * factors[:, 2] + rng.normal(size=rows) > 1
    return features, secret.astype(int)


def cost(rows: int, columns: int) -> tuple[float, float]:
    """Seconds and growth of peak memory in MB of one audit. It needs a process of its own."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    features, secret = synthetic(rows, columns)
    start = time.perf_counter()
    audit(features, {"secret": secret})
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def compare(
    features: np.ndarray,
    secret: np.ndarray,
    targets: dict[str, np.ndarray],
    groups: np.ndarray | None,
    peers: dict,
    peer_folds: int,
) -> None:
    start = time.perf_counter()
    given = dict.fromkeys(targets, 0.0)  # The peers do not read the targets either.
    result = audit(features, {"secret": secret}, targets, groups=groups, target_accuracy=given)
    ours, found = time.perf_counter() - start, result.private["secret"]
    low, high = found.interval
    print(f"{'jaxpriv':22}{ours:7.1f} s  leak {found.leak:.4f} ({low:.4f} to {high:.4f})")
    print("  alone:", ", ".join(f"{name} {leak:.4f}" for name, leak in found.attackers.items()))

    person = relate_rows(features, combine(secret, *targets.values()), groups).person
    combination = combine(np.zeros_like(secret), *targets.values())
    cells = Cells(secret, combination, person, secret.max() + 1)
    splits = split_by_person(person, cells.cell, np.random.default_rng([0, 0]))[:peer_folds]
    x = np.hstack([features, np.eye(combination.max() + 1, dtype=features.dtype)[combination]])
    total = 0.0
    for name, peer in peers.items():
        scores = np.zeros((len(x), cells.classes))
        start = time.perf_counter()
        for split in splits:
            known = np.concatenate([split.train, split.validation])
            scaler, model = StandardScaler().fit(x[known]), peer(random_state=0)
            # Weights make boosting many times slower, so its answers are balanced afterwards.
            weighted = peer is not HistGradientBoostingClassifier
            weight = cells.weights(known) * len(known) if weighted else None
            with warnings.catch_warnings(action="ignore"):
                model.fit(scaler.transform(x[known]), secret[known], sample_weight=weight)
            chances = model.predict_proba(scaler.transform(x[split.test]))
            scores[np.ix_(split.test, model.classes_)] = chances
            if not weighted:
                scores[split.test] /= np.maximum(cells.count(known), 1)[combination[split.test]]
        seconds = time.perf_counter() - start
        total += seconds
        leak = f"leak {estimate_leak(cells, cells.guess(scores)).leak:.4f}"
        print(f"{name:22}{seconds:7.1f} s  {leak if peer_folds == FOLDS else ''}", flush=True)
    print(f"The peers took {total:.1f} s on {peer_folds} of {FOLDS} folds: {total / ours:.1f}x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--private")
    parser.add_argument("--target", action="append", default=[])
    parser.add_argument("--group")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--columns", type=int, default=512)
    parser.add_argument("--peer-folds", type=int, default=FOLDS, choices=range(1, FOLDS + 1))
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--tuned-peers", action="store_true")
    args = parser.parse_args()
    peers = TUNED_PEERS if args.tuned_peers else PEERS

    if args.scaling:
        for rows in (args.rows // 10, args.rows):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, memory = pool.submit(cost, rows, args.columns).result()
            print(f"{rows:,} x {args.columns}: {seconds:.1f} s, {memory:.0f} MB")
    elif args.features is None:
        compare(*synthetic(args.rows, args.columns), {}, None, peers, args.peer_folds)
    else:
        wanted = [args.private, *args.target]
        (features, *_), labels, *_ = read_labelled_features(
            args.features, args.labels, wanted, args.group
        )
        codes = {name: column.codes[: args.rows] for name, column in labels.columns.items()}
        groups = None if labels.groups is None else combine(labels.groups[: args.rows])
        secret = codes.pop(args.private)
        compare(features[labels.rows[: args.rows]], secret, codes, groups, peers, args.peer_folds)


if __name__ == "__main__":
    main()
