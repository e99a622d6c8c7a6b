"""Fills the reports' templates."""

from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np

from jaxpriv.reporting import pictures, wording


def fill_template(name: str, **values: Any) -> str:
    """One of the templates, with every value escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=wording.percent,
        span=wording.span,
        combination=wording.combination,
        contents=wording.contents,
        data_url=pictures.data_url,
    )
    return environment.get_template(name).render(values)


def render_report(
    figures: Mapping[str, Any],
    points: np.ndarray,
    point_labels: Mapping[str, np.ndarray],
    examples: np.ndarray | None,
) -> str:
    """One self-contained page. Every name is escaped, and the page may load and run nothing.

    Args:
        figures: The contents of audit.json.
        points: Rows for the t-SNE map.
        point_labels: Those rows' labels, by column.
        examples: Originals, reconstructions and floors, (3, count, h, w, c), or None for no images.
    """
    verdict, sentence = wording.headline(figures)
    return fill_template(
        "report.html",
        **figures,
        verdict=verdict,
        sentence=sentence,
        images_leak=wording.images_leak(figures),
        people_link=wording.people_link(figures),
        maps=pictures.draw_maps(points, point_labels) if point_labels else [],
        plots=pictures.plot_trade_off(figures["code"]["trade_off"]) if figures["code"] else [],
        examples=examples,
    )
