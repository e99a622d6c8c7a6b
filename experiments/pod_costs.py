"""Calculates the flops and bytes of an encoder's step on 8 to 256 chips. Nothing is timed.

    python experiments/pod_costs.py

It traces the paper preset's step for each size of pod, and adds up the matrix products,
convolutions and collectives of one chip's program. Loops count as often as they run.
"""

import collections
import math
from typing import Any
from unittest import mock

import jax
from jax.extend.core import jaxprs_in_params

from jaxpriv._distributed.hosts import AXIS
from jaxpriv._training.devices import Hardware, scale
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.config import preset

CELEBA_TRAINING_ROWS = 162_770
V6E_FLOPS, V6E_LINK_BYTES = 918e12, 100e9  # One direction of one of its four links.


def costs(jaxpr: Any, chips: int) -> collections.Counter:
    total: collections.Counter = collections.Counter()
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        inputs = [variable.aval for variable in equation.invars]
        if name == "dot_general":
            summed = math.prod(inputs[0].shape[i] for i in settings["dimension_numbers"][0][0])
            total["products"] += 2 * summed * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            summed = inputs[1].size // inputs[1].shape[settings["dimension_numbers"].rhs_spec[0]]
            # The gradient of a strided convolution skips the zeros between its inputs.
            zeros = math.prod(settings["lhs_dilation"])
            total["convolutions"] += 2 * summed * equation.outvars[0].aval.size // zeros
        elif name == "ppermute":
            total["ring"] += sum(a.size * a.dtype.itemsize for a in inputs)
        elif name in ("psum", "pmax", "pmin"):
            sent = 2 * (chips - 1) / chips  # Of an all-reduce in a ring.
            total["reduced"] += sent * sum(a.size * a.dtype.itemsize for a in inputs)
        elif name == "while":
            raise ValueError("A loop of unknown length cannot be counted.")
        inner = [costs(each, chips) for each in jaxprs_in_params(settings)]
        for kind in set().union(*inner):  # Of a branch, the dearest side.
            times = settings["length"] if name == "scan" else 1
            total[kind] += times * max(each[kind] for each in inner)
    return total


# The models choose their precision and their form of convolution by the back end.
@mock.patch.object(jax, "default_backend", lambda: "tpu")
def main() -> None:
    config = preset("paper")
    stage = synthetic_stage("encoder", config, config.encoder.schedule.batch_size)
    print(
        "| Chips | Batch | Learning rate | Convolutions, GFLOP | Other products, GFLOP "
        "| All-reduce, MB | Ring, MB | Pixels, MB | Arithmetic, ms | Traffic, ms |"
    )
    for chips in (8, 16, 32, 64, 128, 256):
        hardware = Hardware(chips, accelerators=True)
        schedule = scale("encoder", config.encoder.schedule, "auto", CELEBA_TRAINING_ROWS, hardware)
        batch = stage.batches.take(slice(schedule.batch_size // chips))
        trace = jax.make_jaxpr(stage.make_step(AXIS), axis_env=[(AXIS, chips)])
        found = costs(trace(jax.eval_shape(stage.init), batch).jaxpr, chips)
        flops, sent = found["convolutions"] + found["products"], found["reduced"] + found["ring"]
        print(
            f"| {chips} | {schedule.batch_size:,} | {schedule.learning_rate:.2f} "
            f"| {found['convolutions'] / 1e9:,.0f} | {found['products'] / 1e9:.1f} "
            f"| {found['reduced'] / 1e6:.0f} | {found['ring'] / 1e6:.1f} "
            f"| {batch['inputs'].nbytes / 1e6:.1f} | {1e3 * flops / V6E_FLOPS:.2f} "
            f"| {1e3 * sent / V6E_LINK_BYTES:.2f} |"
        )


if __name__ == "__main__":
    main()
