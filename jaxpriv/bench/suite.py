"""The whole benchmark, as `jaxpriv bench` runs it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax

from jaxpriv._distributed import hosts
from jaxpriv._progress import Progress, quiet
from jaxpriv.bench._cases import LOSSES, Case
from jaxpriv.bench._timing import (
    GRADIENT_TOLERANCE,
    LossCheck,
    LossSpeed,
    StepSpeed,
    check_loss,
    has_fused_kernel,
    product_rate,
    time_loss,
    time_split_loss,
    time_training,
)
from jaxpriv.config import preset
from jaxpriv.errors import JaxprivError
from jaxpriv.losses._kernels.tile import WIDEST_FUSED_ROW

CHECKED_ROWS = 1500  # Several tiles of any back end, the last one ragged.


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Everything measured.

    Attributes:
        product_rates: A large matrix product's flops per second, on one device.
        losses: On one device.
        split_losses: With the rows split over all the devices, if there are several.
    """

    device: str
    jax_version: str
    product_rates: dict[str, float]
    checks: list[LossCheck]
    losses: list[LossSpeed]
    steps: list[StepSpeed]
    hosts: int
    devices: int
    split_losses: list[LossSpeed]

    def speedup(self, speed: LossSpeed, over: str) -> float | None:
        """How many times as fast `speed` is as another back end on the same work."""
        for other in self.losses:
            same_work = all(getattr(other, k) == getattr(speed, k) for k in ("loss", "n", "dtype"))
            if same_work and other.backend == over and other.median_seconds:
                return speed.median_seconds and other.median_seconds / speed.median_seconds
        return None


def _checks(case: Case, backend: str) -> list[LossCheck]:
    return [check_loss(dataclasses.replace(case, hard=hard), backend) for hard in (False, True)]


def benchmark(
    losses: Sequence[str] = (),
    sizes: Sequence[int] = (),
    dtypes: Sequence[str] = (),
    *,
    width: int = 128,
    check: bool = False,
    steps: bool = True,
    progress: Progress | None = None,
) -> Benchmark:
    """Times the losses on each back end that this hardware has, and the train steps.

    Several hosts must all call it. The leader alone measures what takes one device.

    Args:
        losses: Names from `jaxpriv.losses`. By default, all.
        sizes: Numbers of rows. By default, those that suit the hardware.
        dtypes: By default float32, and bfloat16 too on an accelerator.
        width: Values in a row.
        check: First compare each back end with the formula in float64, on Gaussian rows and on
            tight clusters.
        steps: Time training too: the quick preset on a CPU, and the paper's on an accelerator.
        progress: Called with a task's name, the work done and its total.
    """
    on_cpu = jax.default_backend() == "cpu"
    sizes = sizes or ((256, 1024, 4096) if on_cpu else (8192, 32768))
    dtypes = dtypes or (("float32",) if on_cpu else ("bfloat16", "float32"))
    for kind, names, known in (("loss", losses, LOSSES), ("dtype", dtypes, GRADIENT_TOLERANCE)):
        if unknown := [name for name in names if name not in known]:
            raise JaxprivError(f"No {kind} is called {unknown[0]!r}. There are {', '.join(known)}.")
    if min(sizes) < 40 or width < 2:
        raise JaxprivError("A benchmark needs at least 40 rows of at least 2 values.")
    backends = ("xla", "pallas") if has_fused_kernel() and width <= WIDEST_FUSED_ROW else ("xla",)
    report = progress or quiet

    def over_cases(task: str, run: Callable, sizes: Sequence[int], backends: Sequence[str]) -> list:
        work = list(itertools.product(losses or LOSSES, dtypes, sizes, backends))
        results = []
        for loss, dtype, n, backend in work:
            results.append(run(Case(loss, n, width, dtype), backend))
            report(task, len(results), len(work))
        return results

    checks: list[LossCheck] = []
    speeds, rates, split_speeds = [], {}, []
    devices = hosts.all_devices()
    if hosts.is_leader():
        if check:
            pairs = over_cases("Checking", _checks, [CHECKED_ROWS], backends)
            checks = list(itertools.chain(*pairs))
        speeds = over_cases("Timing the losses", time_loss, sizes, ("dense", *backends))
        rates = {dtype: product_rate(dtype) for dtype in dtypes}
    if len(devices) > 1:
        split_speeds = over_cases(
            "Timing the split losses", lambda case, _: time_split_loss(case, devices), sizes, [""]
        )
    step_speeds = (
        list(time_training(preset("quick" if on_cpu else "paper", "both"))) if steps else []
    )
    return Benchmark(
        jax.local_devices()[0].device_kind,
        jax.__version__,
        rates,
        checks,
        speeds,
        step_speeds,
        jax.process_count(),
        len(devices),
        split_speeds,
    )
