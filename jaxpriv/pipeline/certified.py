"""A certified run's last stage: the code, its key and its certificate, as files of the run."""

import dataclasses
import json
import secrets
from typing import Any

import numpy as np

from jaxpriv.config import Config
from jaxpriv.data.cache import digest
from jaxpriv.pipeline.decisions import UNFINISHED, digest_of, read_certificate
from jaxpriv.progress import Progress, quiet
from jaxpriv.release.certificate import Certificate
from jaxpriv.release.fitting import fit_code
from jaxpriv.release.rivals import RIVALS, score_rival
from jaxpriv.release.standalone import KEY_BYTES
from jaxpriv.release.study import Study
from jaxpriv.runs.folder import CERTIFICATE, CODE, KEY, Run


def fit_once(
    run: Run,
    config: Config,
    study: Study,
    weights: dict[str, Any],
    inputs: np.ndarray,
    progress: Progress | None,
) -> Certificate:
    """Fits and certifies a code, unless the folder has that of these weights, data and limits."""
    settings, population = config.defence, study.population
    data = digest([run.record["data"]["fingerprint"]])
    earlier, code, codes_tested = read_certificate(run), run.read_file(CODE), 1
    has_model = run.has_checkpoint("model")
    if earlier and earlier.weights is None and has_model:  # 0.2.0 wrote no digests.
        earlier = dataclasses.replace(earlier, weights=digest_of(weights, code or b""), data=data)
    if earlier and earlier.data == data:
        is_asked_for = earlier.max_leak == settings.max_leak
        is_asked_for &= bool(earlier.private) == (population.groups is not None)
        is_in_use = earlier.has_passed and has_model  # Its templates may have been shared.
        if code and earlier.weights == digest_of(weights, code) and (is_asked_for or is_in_use):
            return dataclasses.replace(earlier, max_leak=settings.max_leak)
        codes_tested += earlier.codes_tested

    rivals, report = list(RIVALS) * settings.rivals, progress or quiet
    report("Fitting the code", 0, 1 + len(rivals))
    reader, limits = weights["defence"]["classifier"], population.limits(settings.max_leak)
    coder, certificate = fit_code(study, reader, limits, config.seed)
    points = list(certificate.trade_off)
    for done, kind in enumerate(rivals, 1):
        report("Fitting the code", done, 1 + len(rivals))
        points.append(score_rival(kind, study, inputs, config))
    report("Fitting the code", 1 + len(rivals), 1 + len(rivals))

    certificate = dataclasses.replace(
        certificate,
        trade_off=points,
        max_leak=settings.max_leak,
        failure=UNFINISHED,
        weights=digest_of(weights, code := coder.to_bytes()),
        data=data,
        codes_tested=codes_tested,
    )
    if len(run.read_file(KEY) or b"") < KEY_BYTES:  # Clients may have been given an earlier one.
        run.write_file(KEY, secrets.token_bytes(KEY_BYTES), secret=True)
    run.write_file(CODE, code)
    write_certificate(run, certificate.to_dict())
    return certificate


def write_certificate(run: Run, contents: dict[str, Any]) -> None:
    run.write_file(CERTIFICATE, (json.dumps(contents, indent=2) + "\n").encode())
