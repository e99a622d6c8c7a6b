"""Times the losses beside their peers on the CPU, in one run and on the same inputs.

    pip install --group peers
    python experiments/losses_against_peers.py [--cells 4096x128 ...] [--losses supcon ...]

A peer is timed only once its value agrees with ours. dcor and hyppo have no gradient, so their
value alone stands against our value and gradient. A peer that is over three times slower than the
best one is not tried on larger inputs. Ours and the best peer are then timed again, in turns.
"""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch_losses
from scipy.spatial.distance import cdist

from jaxpriv.bench._cases import DEPENDENCE, LOSSES, TWO_TOWERS, Case
from jaxpriv.bench._dense import TEMPERATURE
from jaxpriv.bench._timing import product_rate, relative_errors, time_calls

CELLS = ["256x128", "700x128", "4096x128", "4096x512", "images", "queue"]
SCAN = "checkpointed scan"
Call = Callable[[], Any]


def in_jax(function: Callable[..., Any], case: Case) -> Call:
    inputs = jax.device_put(case.inputs())
    return lambda: jax.block_until_ready(function(*inputs))


def with_optax(case: Case) -> Call:
    def loss(a: jax.Array, b: jax.Array) -> jax.Array:
        labels = jnp.tile(jnp.arange(len(a)), 2)
        return optax.losses.ntxent(jnp.concatenate([a, b]), labels, TEMPERATURE)

    return in_jax(jax.jit(jax.value_and_grad(loss, (0, 1))), case)


def with_metric_learning(case: Case) -> Call:
    from pytorch_metric_learning.losses import SupConLoss

    # Its NTXentLoss needs positives × negatives of memory. This is the same loss on twins.
    supcon = SupConLoss(temperature=TEMPERATURE)

    def twins(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return supcon(torch.cat([a, b]), torch.arange(len(a)).repeat(2))

    return torch_losses.value_and_grad(supcon if case.loss == "supcon" else twins, case, "cpu")


def with_open_clip(case: Case) -> Call:
    from open_clip.loss import ClipLoss, SigLipLoss

    loss, scalars = (ClipLoss(), [1 / 0.07]) if case.loss == "clip" else (SigLipLoss(), [10, -10])

    def of_directions(*towers: torch.Tensor) -> torch.Tensor:
        return loss(*(torch.nn.functional.normalize(each) for each in towers), *scalars)

    return torch_losses.value_and_grad(of_directions, case, "cpu")


def with_checkpointed_scan(case: Case) -> Call:
    """What a JAX user writes for linear memory: a panel at a time, taken again for the gradient."""
    temperature = 0.07 if case.loss == "clip" else TEMPERATURE
    height = max(h for h in range(1, 1025) if case.n % h == 0)

    def loss(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        a /= temperature

        @jax.checkpoint
        def visit(columns: jax.Array, panel: jax.Array) -> tuple[jax.Array, jax.Array]:
            s = panel @ b.T
            if case.loss == "siglip":
                return columns, jax.nn.softplus(s - 10).sum(axis=1) + 10
            if case.loss == "clip":
                columns = jnp.logaddexp(columns, jax.nn.logsumexp(s, axis=0))
            return columns, jax.nn.logsumexp(s, axis=1)

        columns, rows = jax.lax.scan(visit, jnp.full(len(b), -1e30), a.reshape(-1, height, case.d))
        pooled = (rows.mean() + columns.mean()) / 2 if case.loss == "clip" else rows.mean()
        return pooled - jnp.sum(a * b[: len(a)], axis=1).mean()

    return in_jax(jax.jit(jax.value_and_grad(loss, case.differentiated)), case)


def value_only(statistic: Callable[..., float], case: Case) -> Call:
    x, y = (array.reshape(case.n, -1).astype(np.float64) for array in case.inputs())
    return lambda: (statistic(x, y), None)


def hyppo_dcor(x: np.ndarray, y: np.ndarray) -> float:
    from hyppo.independence import Dcorr

    return Dcorr(bias=True).statistic(x, y) ** 2


def hyppo_hsic(x: np.ndarray, y: np.ndarray) -> float:
    """hyppo's HSIC is the normalised one, so this takes the covariance that it is made from."""
    from hyppo.independence.dcorr import _dcov

    k, m = (np.exp(-cdist(a, a, "sqeuclidean") / (2 * a.var(axis=0).sum())) for a in (x, y))
    return _dcov(k, m, bias=True, only_dcov=True) ** 2


def peers(case: Case) -> dict[str, Callable[[], Call]]:
    found = {
        "dense jax.jit": lambda: in_jax(case.value_and_grad("dense"), case),
        "dense torch.compile": lambda: torch_losses.compiled(case, "cpu"),
    }
    if case.loss == "nt_xent":
        from lightly.loss import NTXentLoss

        found["optax"] = lambda: with_optax(case)
        found["lightly"] = lambda: torch_losses.value_and_grad(NTXentLoss(TEMPERATURE), case, "cpu")
    if case.loss in ("nt_xent", "supcon"):
        found["pytorch-metric-learning"] = lambda: with_metric_learning(case)
    if case.loss == "squared_distance_correlation":
        import dcor

        found["dcor"] = lambda: value_only(dcor.distance_correlation_sqr, case)
    if case.loss in ("clip", "siglip"):
        found["open_clip"] = lambda: with_open_clip(case)
    if case.loss in TWO_TOWERS:
        found[SCAN] = lambda: with_checkpointed_scan(case)
    if case.loss in DEPENDENCE:
        statistic = hyppo_hsic if case.loss == "hsic" else hyppo_dcor
        found["hyppo"] = lambda: value_only(statistic, case)
    return found


def compare(case: Case, outrun: set[tuple[str, str]]) -> dict[str, Any]:
    ours = in_jax(case.value_and_grad("auto"), case)
    wanted = ours()
    calls, seconds = {}, {}
    for name, build in peers(case).items():
        if (case.loss, name) in outrun:
            continue
        calls[name] = build()
        value, gradients = calls[name]()
        errors = relative_errors((value, gradients or wanted[1]), wanted)
        if not (errors[0] < 1e-3 and errors[1] < 1e-2):
            raise SystemExit(f"{name} disagrees on {case}: errors {errors}")
        seconds[name] = time_calls(calls[name], seconds=0.2).median
    best = min(seconds, key=seconds.__getitem__)
    if case.n >= 1024:
        slow = (name for name, taken in seconds.items() if taken > 3 * seconds[best])
        outrun.update((case.loss, name) for name in slow if not name.startswith(("dense", SCAN)))
    turns = [[time_calls(call, seconds=0.2).median for call in (ours, calls[best])] for _ in "123"]
    mine, seconds[best] = map(statistics.median, zip(*turns, strict=True))
    best = min(seconds, key=seconds.__getitem__)
    floor = case.flops / product_rate(case.dtype)
    shape = "images" if case.image_shape else "queue" if case.queue else ""
    scan = f"  scan {seconds[SCAN] / mine:5.2f}x" if SCAN in seconds else ""
    print(
        f"{case.loss:29} {case.n:5} x {case.d:3} {shape:6} ours {1e3 * mine:8.2f} ms  floor "
        f"{1e3 * floor:7.2f}  {best:20} {1e3 * seconds[best]:8.2f}  {seconds[best] / mine:5.2f}x"
        f"{scan}",
        flush=True,
    )
    return {**dataclasses.asdict(case), "ours": mine, "floor": floor, "peers": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", nargs="+", default=LOSSES, choices=LOSSES)
    parser.add_argument("--cells", nargs="+", default=CELLS, help="ROWSxWIDTH, images, queue")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    cases = []
    for cell in options.cells:
        for loss in options.losses:
            if "x" in cell:
                cases.append(Case(loss, *map(int, cell.split("x"))))
            elif (cell, loss) == ("queue", "info_nce"):
                cases.append(Case(loss, 256, queue=65_536))
            elif cell == "images" and loss in DEPENDENCE:
                cases.append(Case(loss, 1024, image_shape=(128, 128, 3)))
    outrun: set[tuple[str, str]] = set()
    results = [compare(case, outrun) for case in cases]
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
