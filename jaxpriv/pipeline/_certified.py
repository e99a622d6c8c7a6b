"""A certified run's last stage: the code, its key and its certificate, as files of the run."""

import dataclasses
import json
import secrets
from functools import partial
from typing import Any

import numpy as np

from jaxpriv._labelled import FeatureSet
from jaxpriv._progress import Progress, quiet
from jaxpriv._runs import CERTIFICATE, CODE, KEY, Run
from jaxpriv.audit._threads import in_parallel
from jaxpriv.config import Config
from jaxpriv.data._decoding import digest
from jaxpriv.pipeline._model import UNFINISHED, digest_of, read_certificate
from jaxpriv.release._fitting import RIVALS, fit_code, make_certificate, score_rival
from jaxpriv.release.certificate import Certificate
from jaxpriv.release.coder import Coder
from jaxpriv.release.standalone import KEY_BYTES

_OF_THE_CODES_PAST = ("trade_off", "has_passed", "codes_tested")


def fit_once(
    run: Run,
    config: Config,
    dataset: FeatureSet,
    weights: dict[str, Any],
    inputs: np.ndarray,
    progress: Progress | None,
) -> Certificate:
    """Fits and certifies a code, unless the folder has that of these weights, data and limits."""
    settings, labelled = config.defence, dataset.labelled
    reader, limits = weights["defence"]["classifier"], labelled.limits(settings.max_leak)
    data = digest([run.record["data"]["fingerprint"]])
    earlier, code, codes_tested = read_certificate(run), run.read_file(CODE) or b"", 1
    has_model = run.has_checkpoint("model")
    # 0.2.0 wrote no digests.
    if earlier and (earlier.data == data or (earlier.data is None and has_model)):
        is_asked_for = (
            earlier.weights == digest_of(weights, code)
            and earlier.max_leak == settings.max_leak
            and bool(earlier.private) == (labelled.groups is not None)
        )
        if is_asked_for:
            return earlier
        if code and has_model and earlier.has_passed:
            # Its templates may have been shared, so the code stays, and is certified afresh.
            found = make_certificate(dataset, Coder.from_bytes(code, reader), limits, config.seed)
            carried = {name: getattr(earlier, name) for name in _OF_THE_CODES_PAST}
            return _store(run, dataclasses.replace(found, **carried), config, weights, code, data)
        codes_tested += earlier.codes_tested

    rivals, report = list(RIVALS) * settings.rivals, progress or quiet
    report("Fitting the code", 0, 1)
    # Most of each task is compiling, on one core. The last rival takes longest.
    tasks: list[Any] = [partial(fit_code, dataset, reader, limits, config.seed)]
    tasks += [partial(score_rival, kind, dataset, inputs, config) for kind in rivals[::-1]]
    (coder, certificate), *of_rivals = in_parallel(tasks)
    report("Fitting the code", 1, 1)

    points = [*certificate.trade_off, *of_rivals[::-1]]
    certificate = dataclasses.replace(certificate, trade_off=points, codes_tested=codes_tested)
    provide_key(run)
    run.write_file(CODE, code := coder.to_bytes())
    return _store(run, certificate, config, weights, code, data)


def provide_key(run: Run) -> None:
    if len(run.read_file(KEY) or b"") < KEY_BYTES:  # Clients may have been given an earlier one.
        run.write_file(KEY, secrets.token_bytes(KEY_BYTES), secret=True)


def _store(
    run: Run, found: Certificate, config: Config, weights: Any, code: bytes, data: str
) -> Certificate:
    """Ties a certificate to what it is of. The run has not passed on it until its audit ends."""
    certificate = dataclasses.replace(
        found,
        max_leak=config.defence.max_leak,
        failure=UNFINISHED,
        weights=digest_of(weights, code),
        data=data,
    )
    run.write_record()
    write_certificate(run, certificate.to_dict())
    return certificate


def write_certificate(run: Run, contents: dict[str, Any]) -> None:
    run.write_file(CERTIFICATE, (json.dumps(contents, indent=2) + "\n").encode())
