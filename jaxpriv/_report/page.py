"""Fills the reports' templates, and draws their pictures."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image
from sklearn.manifold import TSNE

from jaxpriv._report import wording
from jaxpriv._stats import limits

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#8c6d31")
_OTHERS = "#a0a0a0"
_MIN_PLACES = 8
_JITTER = 1.2


class Series(NamedTuple):
    label: str
    colour: str


class Map(NamedTuple):
    name: str
    legend: list[Series]
    dots: list[tuple[float, float, str]]  # x and y from 0 to 100, and a colour.


class Plot(NamedTuple):
    """Places run from 0 to 100, rightwards and upwards. A tick is a place and its value."""

    title: str
    x_ticks: list[tuple[float, float]]
    y_ticks: list[tuple[float, float]]
    dots: list[tuple[float, float]]


def plot_trade_off(points: Sequence[Mapping[str, Any]]) -> list[Plot]:
    """What some ways of sharing keep, against their leak above chance, all in percent."""
    x_ticks, xs = _axis([point["excess"] for point in points], including=0.0)
    plots = []
    for key, title in (("kept", "Variance of the features kept"), ("accuracy", "Target accuracy")):
        y_ticks, ys = _axis([point[key] for point in points], including=points[0][key] - 0.02)
        plots.append(Plot(title, x_ticks, y_ticks, list(zip(xs, ys, strict=True))))
    return plots


def _axis(shares: list[float], including: float) -> tuple[list[tuple[float, float]], list[float]]:
    from matplotlib.ticker import MaxNLocator

    values = 100 * np.array([including, *shares])
    ticks = np.array(MaxNLocator(5, steps=[1, 2, 5]).tick_values(values.min(), values.max() + 0.1))

    def places(some: np.ndarray) -> list[float]:
        return np.interp(some, ticks[[0, -1]], [0, 100]).round(1).tolist()

    return list(zip(places(ticks), ticks.round(6).tolist(), strict=True)), places(values[1:])


def data_url(image: np.ndarray) -> str:
    """A uint8 image (h, w, 1 or 3) as an embedded PNG."""
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(buffer, "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def draw_maps(points: np.ndarray, labels: Mapping[str, np.ndarray]) -> list[Map]:
    """One t-SNE layout of the rows, coloured once by each label."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(points))  # So that no class is always painted on top.
    places = _lay_out(points, rng)[order].round(1).tolist()
    maps = []
    for name, values in labels.items():
        classes, counts = np.unique(values, return_counts=True)
        common = np.sort(classes[np.argsort(-counts, kind="stable")[: len(_COLOURS)]])
        colours = dict(zip(common.tolist(), _COLOURS, strict=False))
        legend = [Series(*pair) for pair in colours.items()]
        legend += [Series("others", _OTHERS)] * (len(classes) > len(common))
        painted = zip(places, values[order], strict=True)
        maps.append(Map(name, legend, [(x, y, colours.get(v, _OTHERS)) for (x, y), v in painted]))
    return maps


def _lay_out(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Equal rows share one place, and are scattered a little around it so that all show."""
    distinct, place = np.unique(points, axis=0, return_inverse=True)
    distinct = np.pad(distinct, ((0, 0), (0, 1)))
    if points.shape[1] == 1:
        layout = distinct[:, :2]
    elif len(distinct) < _MIN_PLACES:  # Too few for t-SNE, so they go round a circle.
        angles = 2 * np.pi * np.arange(len(distinct)) / len(distinct)
        layout = np.column_stack([np.cos(angles), np.sin(angles)]).round(6)
    else:
        model = TSNE(perplexity=min(25, len(distinct) / 4), max_iter=400, random_state=0)
        layout = model.fit_transform(distinct)
    centred = layout - (layout.min(axis=0) + layout.max(axis=0)) / 2
    scaled = 50 + 44 * centred / np.maximum(np.abs(centred).max(axis=0), 1e-12)
    repeated = np.bincount(place.ravel())[place.ravel(), None] > 1
    return scaled[place.ravel()] + repeated * rng.normal(0, _JITTER, (len(points), 2))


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
        data_url=data_url,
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
        images_leak=limits.images_leak(figures),
        people_link=limits.people_link(figures),
        maps=draw_maps(points, point_labels) if point_labels else [],
        plots=plot_trade_off(figures["code"]["trade_off"]) if figures["code"] else [],
        examples=examples,
    )
