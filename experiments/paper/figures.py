"""The paper's figures, drawn from the test rows."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from experiments.paper import measures
from experiments.paper.methods import share
from experiments.paper.study import Study
from experiments.paper.tables import Line
from jaxpriv._report.page import draw_maps

_MAP_POINTS = 1000


def maps(study: Study, lines: Sequence[Line], seed: int) -> Figure:
    """A t-SNE map of each line's templates: by the target above, and by the secret below."""
    rows = np.random.default_rng(seed).permutation(study.split.test)[:_MAP_POINTS]
    columns = study.examples.targets | study.examples.private
    labels = {name: np.array(c.classes)[c.codes[rows]] for name, c in columns.items()}
    figure = Figure((3 * len(lines), 3 * len(labels)), layout="constrained")
    for line, panels in zip(lines, figure.subplots(2, len(lines), squeeze=False).T, strict=True):
        drawn = draw_maps(share(study, line.row, seed)["templates"][rows], labels)
        for panel, (name, legend, dots) in zip(panels, drawn, strict=True):
            x, y, colours = zip(*dots, strict=True)
            panel.scatter(x, y, s=4, c=colours, linewidths=0)
            for label, colour in legend:
                panel.scatter([], [], s=12, c=colour, label=f"{name}: {label}")
            panel.set(xticks=[], yticks=[])
        panels[0].set_title(line.label)
    for panel in panels:
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def reconstructions(study: Study, lines: Sequence[Line], seed: int) -> Figure:
    """The same few images, and below them what a decoder draws from each line's templates."""
    strips = {"Originals": study.examples.inputs[measures.shown_rows(study)]}
    strips |= {line.label: measures.decoded(study, line.row, seed)["pictures"] for line in lines}
    figure = Figure((8, 0.7 * len(strips)), layout="constrained")
    for panel, (label, images) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        panel.imshow(np.hstack(images), cmap="gray", vmin=0, vmax=255)
        panel.set(xticks=[], yticks=[])
        panel.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure
