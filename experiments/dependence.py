"""Times the dependence measures where they resolve close rows, where they need not, and linear CKA.

    python experiments/dependence.py hard | cka
    python experiments/dependence.py ordinary OTHER_CHECKOUT

`ordinary` takes turns with the losses of another checkout, in one process.
"""

import functools
import importlib
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv import losses
from jaxpriv.bench._cases import DEPENDENCE, Case
from jaxpriv.bench._timing import product_rate, relative_errors, time_calls

RANDOM = np.random.default_rng(0)


def in_turns(*calls: Callable[[], Any], turns: int = 5) -> list[float]:
    """Each call's median milliseconds."""
    times = [[time_calls(call, seconds=0.2).median for call in calls] for _ in range(turns)]
    return [1e3 * statistics.median(each) for each in zip(*times, strict=True)]


def with_gradient(loss: Callable, x: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    both, inputs = jax.jit(jax.value_and_grad(loss, 1)), jax.device_put((x, y))
    return lambda: jax.block_until_ready(both(*inputs))


def ordinary(checkout: str) -> None:
    for name in [name for name in sys.modules if name.startswith("jaxpriv")]:
        del sys.modules[name]
    sys.path.insert(0, checkout)
    other = importlib.import_module("jaxpriv.losses")
    cases = {f"{n} Gaussian rows": Case("hsic", n).inputs() for n in (256, 1024, 4096)}
    cases["1024 images"] = Case("hsic", 1024, image_shape=(64, 64, 3)).inputs()
    x, y = cases["4096 Gaussian rows"]
    cases["4096 codes"] = x, y[RANDOM.integers(0, 16, len(y))]
    for title, inputs in cases.items():
        for name in DEPENDENCE:
            pair = (with_gradient(getattr(each, name), *inputs) for each in (losses, other))
            now, then = in_turns(*pair)
            print(f"{title:20} {name:29} {now:8.2f} ms, the other {then:8.2f}: {now / then:.2f}")


def direct_dcor(x: jax.Array, y: jax.Array) -> jax.Array:
    def centred(rows: jax.Array) -> jax.Array:
        squares = jnp.sum((rows[:, None] - rows) ** 2, axis=2)
        distances = jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
        means = distances.mean(axis=1)
        return distances - means - means[:, None] + means.mean()

    a, b = centred(x), centred(y)
    return jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b))


def hard() -> None:
    for n in (256, 1024, 2048):
        x = RANDOM.normal(size=(n, 128))
        cases = {
            "clusters": x + 1e4 * x[RANDOM.integers(0, 8, n)],
            "near copies": np.tile(x[: n // 2], (2, 1)) + 1e-3 * x,
            "a line": x[:, :1] * x[0] + 1e-4 * x,
        }
        for title, y in cases.items():
            measures = losses.squared_distance_correlation, direct_dcor
            ours, dense = (with_gradient(f, *np.float32([x, y])) for f in measures)
            mine, theirs = in_turns(ours, dense, turns=1)
            print(
                f"{n:5} {title:12} {mine:8.1f} ms, dense {theirs:8.1f}: {theirs / mine:.1f}x."
                f" The gradients differ by {relative_errors(ours(), dense())[1]:.0e}"
            )


def cka() -> None:
    import torch

    def plain(x: Any, y: Any) -> float:
        x, y = x - x.mean(0), y - y.mean(0)
        xy, xx, yy = (float(((a.T @ b) ** 2).sum()) for a, b in ((x, y), (x, x), (y, y)))
        return xy / (xx * yy) ** 0.5

    x, y = Case("hsic", 100_000, 512).inputs()
    ours = functools.partial(losses.hsic, *jax.device_put((x, y)), kernel="linear", normalized=True)
    calls = ours, lambda: plain(x, y), lambda: plain(torch.from_numpy(x), torch.from_numpy(y))
    for name, call, taken in zip(
        ("ours", "NumPy", "PyTorch"), calls, in_turns(*calls, turns=2), strict=True
    ):
        print(f"{name:8} {taken:6.0f} ms  {call():.6f}")
    print(f"flop floor {4e3 * x.size * 512 / product_rate('float32'):.0f} ms")


if __name__ == "__main__":
    {"ordinary": ordinary, "hard": hard, "cka": cka}[sys.argv[1]](*sys.argv[2:])
