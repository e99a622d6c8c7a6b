"""The report's pictures: images as data URLs, and a t-SNE map as coordinates."""

import base64
import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image
from sklearn.manifold import TSNE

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
    if len(distinct) < _MIN_PLACES or points.shape[1] == 1:
        layout = distinct[:, :2]
    else:
        model = TSNE(perplexity=min(25, len(distinct) / 4), max_iter=400, random_state=0)
        layout = model.fit_transform(distinct)
    centred = layout - (layout.min(axis=0) + layout.max(axis=0)) / 2
    scaled = 50 + 44 * centred / np.maximum(np.abs(centred).max(axis=0), 1e-12)
    repeated = np.bincount(place.ravel())[place.ravel(), None] > 1
    return scaled[place.ravel()] + repeated * rng.normal(0, _JITTER, (len(points), 2))
