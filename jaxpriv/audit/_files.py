"""Writes audit.json and report.html."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxpriv._io import Output
from jaxpriv._report.page import render_report
from jaxpriv._report.wording import as_options
from jaxpriv._runs import AUDIT, RECORD, REPORT
from jaxpriv.audit._results import Audit, Exhibits
from jaxpriv.audit._threads import single_threaded
from jaxpriv.errors import JaxprivError


def report_output(folder: Path) -> Output:
    """Refuses a folder whose audit.json or report.html is not of an earlier audit."""
    if (folder / RECORD).exists():
        raise JaxprivError(
            f"{folder} is a run folder, whose own audit would be lost. Use another `out`."
        )
    return Output(
        "an earlier audit",
        (folder / AUDIT, folder / REPORT),
        lambda _: {"format_version", "private"} <= set(json.loads((folder / AUDIT).read_bytes())),
    )


def write_report(
    result: Audit,
    folder: str | Path,
    *,
    facts: Mapping[str, Any] | None = None,
    show_images: bool = False,
) -> None:
    """Writes ``audit.json`` and ``report.html``, which replace only those of an earlier audit.

    Args:
        result: What `audit` returned.
        folder: Made if it is missing.
        facts: Lines for the report's last table, and the ``run`` entry of the JSON.
        show_images: Whether the report shows a few original images and their reconstructions.
            It is the file that people pass on, so by default it does not.
    """
    report_output(Path(folder)).write(*report_files(result, facts, show_images).values())


@single_threaded()
def report_files(
    result: Audit, facts: Mapping[str, Any] | None, show_images: bool
) -> dict[str, bytes]:
    """The content of each, by name."""
    figures = result.to_dict() | {"run": dict(facts or {})}
    figures |= {
        key: list(map(as_options, figures[key])) for key in ("notes", "obstacles", "reasons")
    }
    shown = result.exhibits or Exhibits(np.empty((0, 0)), {}, None)
    examples = shown.pictures if show_images else None
    texts = {
        AUDIT: json.dumps(figures, indent=2, allow_nan=False, default=str) + "\n",
        REPORT: render_report(figures, shown.points, shown.point_labels, examples),
    }
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
