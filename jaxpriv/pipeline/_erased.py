"""An erasing run's own stages: the flow, and the choice of its strength as a file of the run."""

import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpriv._labelled import TRAIN, FeatureSet
from jaxpriv._progress import Progress, quiet
from jaxpriv._runs import CODE, ERASURE, Run
from jaxpriv._training import flow
from jaxpriv._training.devices import Hardware, scale
from jaxpriv._training.state import State
from jaxpriv.config import Config, check_max_leak
from jaxpriv.data._decoding import digest
from jaxpriv.pipeline._certified import provide_key
from jaxpriv.pipeline._model import digest_of
from jaxpriv.release._erasure import prepare_flow, tune
from jaxpriv.release.eraser import Basis
from jaxpriv.release.reader import Reader


def train_flow(
    run: Run,
    config: Config,
    dataset: FeatureSet,
    weights: dict[str, Any],
    fit: Callable[..., State],
) -> dict[str, Any]:
    """The weights to add. Every host makes this call."""
    rows, hardware = len(dataset.labelled.rows(TRAIN)), Hardware(**run.record["hardware"])
    schedule = scale("defence", flow.SCHEDULE, "auto", rows, hardware)
    reader = Reader.of(dataset.labelled, weights["defence"]["classifier"])
    basis, stage = prepare_flow(
        dataset, reader, config.defence.template_size, schedule, config.seed
    )
    return {"basis": basis._asdict(), "flow": fit(stage).params["flow"]}


def tune_once(
    run: Run,
    config: Config,
    dataset: FeatureSet,
    weights: dict[str, Any],
    progress: Progress | None,
) -> dict[str, Any]:
    """The facts of a strength: that in the folder, if it is of these weights and limits."""
    max_leak, data, times = config.defence.max_leak, digest([run.record["data"]["fingerprint"]]), 1
    if stored := run.read_file(ERASURE):
        earlier = json.loads(np.load(io.BytesIO(stored))["facts"].item())
        code = run.read_file(CODE) if dataset.labelled.targets else b""
        is_of_these = earlier["weights"] == digest_of(weights, code or b"")
        if is_of_these and check_max_leak(earlier["max_leak"]) == max_leak:
            return earlier
        times += earlier["times_tested"] * (earlier["data"] == data)
    report = progress or quiet
    report("Choosing the strength", 0, 1)
    reader = Reader.of(dataset.labelled, weights["defence"]["classifier"])
    basis, limits = Basis(**weights["basis"]), dataset.labelled.limits(max_leak)
    eraser, tried = tune(dataset, reader, basis, weights["flow"], limits, config.seed)
    report("Choosing the strength", 1, 1)
    code = eraser.coder.to_bytes() if eraser.coder else b""
    facts = {
        "size": eraser.vector_size,
        "noise": tried[-1]["noise"],
        "tried": tried,
        "constant_share": eraser.coder.code.constant_share if eraser.coder else 0.0,
        "max_leak": max_leak,
        "weights": digest_of(weights, code),
        "data": data,
        "times_tested": times,
    }
    arrays: dict[str, Any] = eraser.strength._asdict() | {
        "read_classes": reader.classes,
        "facts": json.dumps(facts),
    }
    np.savez(file := io.BytesIO(), **arrays)
    run.write_record()  # It has not passed on this choice until its audit ends.
    provide_key(run)
    if code:
        run.write_file(CODE, code)
    run.write_file(ERASURE, file.getvalue())
    return json.loads(arrays["facts"])
