"""Writes audit.json and report.html."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxpriv.audit.results import Audit, Exhibits
from jaxpriv.errors import JaxprivError
from jaxpriv.reporting.page import render_report
from jaxpriv.runs.folder import AUDIT, REPORT


def check_report_folder(folder: Path) -> None:
    """Refuses a folder whose audit.json or report.html is not of an earlier audit."""
    try:
        is_free = {"format_version", "private"} <= set(json.loads((folder / AUDIT).read_bytes()))
    except FileNotFoundError:
        is_free = not (folder / REPORT).exists()
    except (ValueError, TypeError):
        is_free = False
    if not is_free:
        raise JaxprivError(
            f"{folder} holds a report that is not an audit's, and would be lost. Use another one."
        )


def write_report(
    result: Audit,
    folder: str | Path,
    *,
    facts: Mapping[str, Any] | None = None,
    show_images: bool = False,
) -> None:
    """Writes ``audit.json`` and ``report.html``, replacing earlier ones only once both are whole.

    Args:
        result: What `audit` returned.
        folder: Made if it is missing.
        facts: Lines for the report's last table, and the ``run`` entry of the JSON.
        show_images: Whether the report shows a few original images and their reconstructions.
            It is the file that people pass on, so by default it does not.
    """
    figures = result.to_dict() | {"run": dict(facts or {})}
    shown = result.exhibits or Exhibits(np.empty((0, 0)), {}, None)
    examples = shown.pictures if show_images else None
    texts = {
        REPORT: render_report(figures, shown.points, shown.point_labels, examples),
        AUDIT: json.dumps(figures, indent=2, allow_nan=False, default=str) + "\n",
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / f".{name}.draft").write_text(text, "utf-8", errors="backslashreplace")
    for name in texts:
        (folder / f".{name}.draft").replace(folder / name)
