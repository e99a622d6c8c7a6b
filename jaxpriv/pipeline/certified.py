"""A certified run's last stage: the code, its key and its certificate, as files of the run."""

import dataclasses
import json
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxpriv.config import Config
from jaxpriv.progress import Progress, quiet
from jaxpriv.release.certification import certify_code, failure, name_secrets, shortage
from jaxpriv.release.choice import Choice, choose_code
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader
from jaxpriv.release.rivals import RIVALS, score_rival
from jaxpriv.release.standalone import KEY_BYTES
from jaxpriv.release.study import Study
from jaxpriv.reporting.wording import contents
from jaxpriv.runs.folder import CERTIFICATE, CODE, KEY, Run
from jaxpriv.stats.certificate import CONFIDENCE
from jaxpriv.training.defence import read_classes

_NO_PEOPLE = "A certificate counts people, so it needs --group or --one-row-per-person."


def fit_once(
    run: Run,
    config: Config,
    study: Study,
    reader_params: Any,
    inputs: np.ndarray,
    private: Iterable[str],
    progress: Progress | None,
) -> None:
    """Fits and certifies a code, unless the run has one: the test people meet only one code."""
    if run.read_file(CERTIFICATE) is not None:
        return
    settings, names = config.defence, list(private)
    rivals = RIVALS if settings.rivals else {}
    report = progress or quiet
    report("Fitting the code", 0, 1 + len(rivals))
    reader = Reader(reader_params, read_classes(settings, study.columns))
    choice = choose_code(study, reader, settings.max_leak, config.seed)
    points = _points(choice)
    for done, (kind, name) in enumerate(rivals.items(), 1):
        report("Fitting the code", done, 1 + len(rivals))
        rival = score_rival(kind, study, inputs, config)
        points.append({"name": name, "kind": "paper", **rival._asdict()})
    report("Fitting the code", 1 + len(rivals), 1 + len(rivals))

    coder = Coder(reader, choice.chosen.code)
    bounds = certify_code(study, coder, settings.max_leak, config.seed)
    titles = name_secrets(names)
    notes = [
        shortage(title, b) for title, b in zip(titles, bounds, strict=False) if b.bound is None
    ]
    as_dicts = list(map(dataclasses.asdict, bounds))
    certificate = {
        "words": coder.code.words,
        "bits": coder.code.bits,
        "confidence": CONFIDENCE,
        "max_leak": settings.max_leak,
        "failure": failure(choice, dict(zip(titles, bounds, strict=False)), settings.max_leak),
        "private": dict(zip(names, as_dicts, strict=False)),
        "joint": as_dicts[-1] if len(bounds) > 1 else None,
        "trade_off": points,
        "notes": notes if bounds else [_NO_PEOPLE],
    }
    run.write_file(KEY, secrets.token_bytes(KEY_BYTES), secret=True)
    run.write_file(CODE, coder.to_bytes())
    run.write_file(CERTIFICATE, (json.dumps(certificate, indent=2) + "\n").encode())


def read_certificate(run: Run) -> dict[str, Any] | None:
    content = run.read_file(CERTIFICATE)
    return None if content is None else json.loads(content)


def _points(choice: Choice) -> list[dict[str, Any]]:
    """The codes that were tried, with their scores on the validation people."""
    points = []
    for place, each in enumerate(choice.tried):
        name = f"Balanced: {contents(each.code.bits)}" if place else "Only the predicted labels"
        kind = "chosen" if each is choice.chosen else "code" if place else "labels"
        scores = {"accuracy": each.accuracy, "excess": each.excess, "kept": each.kept}
        points.append({"name": name, "kind": kind, **scores})
    return points
