"""The paper's tables: their rows, what it reports for them, and what is measured beside that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from experiments.paper import measures
from experiments.paper.methods import Row
from experiments.paper.study import Arrays, Study

CERTIFIED = Row("certified")


class Line(NamedTuple):
    """``reported`` holds the paper's figures, as it prints them."""

    label: str
    row: Row
    reported: dict[str, str]


class Reported(NamedTuple):
    """A column with the paper's value of the figure in the column before it."""

    key: str
    title: str = "Paper"


class Measured(NamedTuple):
    """A column with one of a measure's figures, and in brackets those ``beside`` it."""

    title: str
    measure: Callable[[Study, Row, int], Arrays]
    key: str
    beside: tuple[str, ...] = ()
    percent: bool = False


class Table(NamedTuple):
    title: str
    lines: list[Line]
    columns: list[Reported | Measured]


def _lines(keys: str, *entries: tuple[str, Row, str]) -> list[Line]:
    lines = [
        Line(label, row, dict(zip(keys.split(), figures.split(), strict=True)))
        for label, row, figures in entries
    ]
    return [*lines, Line("Certified default", CERTIFIED, {})]


def _private_accuracy(key: str) -> Measured:
    title = "Private accuracy (majority)"
    return Measured(title, measures.inferred, key, ("majority_share",), percent=True)


_ACCURACY = [
    Measured("Accuracy", measures.utility, "accuracy", percent=True),
    Reported("accuracy"),
]
_NEW_DECODER = Measured("Audit: SSIM (floor)", measures.reconstruction, "ssim", ("ssim_floor",))
_NEW_ATTACKER = [
    Measured("Audit: leak (chance 50)", measures.leak, "leak", ("low", "high"), percent=True),
    Measured("Certificate", measures.utility, "bound", percent=True),
]

TABLES = {
    "table1": Table(
        "Table 1: classification against correlation",
        _lines(
            "accuracy dcor hsic",
            ("No defence", Row("features", "supcon"), "98.48 0.714 0.62"),
            ("DistCorr, γ = 2", Row("dcor", "supcon", 2), "98.2 0.24 0.25"),
            ("DistCorr, γ = 20", Row("dcor", "supcon", 20), "98.1 0.21 0.23"),
            ("HSIC, γ = 2", Row("hsic", "supcon", 2), "98.23 0.32 0.026"),
            ("HSIC, γ = 20", Row("hsic", "supcon", 20), "98.17 0.29 0.007"),
        ),
        [
            *_ACCURACY,
            Measured("DistCorr (floor)", measures.dependence, "dcor", ("dcor_floor",)),
            Reported("dcor"),
            Measured("HSIC (floor)", measures.dependence, "hsic", ("hsic_floor",)),
            Reported("hsic"),
            Measured("Unbiased DistCorr given the target", measures.dependence, "beyond_target"),
            _NEW_DECODER,
        ],
    ),
    "table2": Table(
        "Table 2: image reconstruction",
        _lines(
            "ssim ms_ssim accuracy",
            ("No defence", Row("features", "supcon"), "0.4 0.56 98.48"),
            ("Noisy images", Row("noisy_images", "supcon"), "0.36 0.50 98.41"),
            ("Noisy features", Row("noisy_features", "supcon"), "0.30 0.43 98.37"),
            ("DistCorr, γ = 2", Row("dcor", "supcon", 2), "0.19 0.16 98.2"),
        ),
        [
            *_ACCURACY,
            Measured("SSIM", measures.decoded, "ssim"),
            Reported("ssim"),
            Measured("MS-SSIM", measures.decoded, "ms_ssim"),
            Reported("ms_ssim"),
            _NEW_DECODER,
            Measured(
                "Audit: MS-SSIM (floor)", measures.reconstruction, "ms_ssim", ("ms_ssim_floor",)
            ),
        ],
    ),
    "table3": Table(
        "Table 3: the obfuscator against the attribute attack",
        _lines(
            "accuracy private",
            ("UniCon, γ = 1", Row("adversary", "private_unicon", 1), "98.37 32.5"),
            ("UniCon, γ = 2", Row("adversary", "private_unicon", 2), "98.34 25.32"),
            ("UniCon, γ = 10", Row("adversary", "private_unicon", 10), "98.30 19.58"),
            ("SupCon, γ = 1", Row("adversary", "private_supcon", 1), "98.33 25.32"),
            ("SupCon, γ = 2", Row("adversary", "private_supcon", 2), "98.31 25.32"),
            ("SupCon, γ = 10", Row("adversary", "private_supcon", 10), "98.30 17.89"),
            ("No obfuscator", Row("features", "private_supcon"), "98.34 82.2"),
        ),
        [
            *_ACCURACY,
            _private_accuracy("accuracy"),
            Reported("private"),
            Measured("Commonest answer", measures.inferred, "commonest_answer", percent=True),
            *_NEW_ATTACKER,
        ],
    ),
    "table4": Table(
        "Table 4: privacy against utility",
        _lines(
            "accuracy private",
            ("NT-Xent, no defence", Row("features", "nt_xent"), "98.24 86.3"),
            ("NT-Xent, noisy images", Row("noisy_images", "nt_xent"), "98.03 86.05"),
            ("NT-Xent, noisy features", Row("noisy_features", "nt_xent"), "97.61 84.5"),
            ("Private UniCon", Row("features", "private_unicon"), "98.38 82.23"),
            ("Private SupCon", Row("features", "private_supcon"), "98.34 82.2"),
            ("Private UniCon, γ = 1", Row("adversary", "private_unicon", 1), "98.30 67.5"),
            ("Private SupCon, γ = 1", Row("adversary", "private_supcon", 1), "98.30 74.68"),
            ("DeepObfuscator", Row("deep_obfuscator", gamma=1), "97.75 76.03"),
        ),
        [
            *_ACCURACY,
            _private_accuracy("flipped"),
            Reported("private"),
            *_NEW_ATTACKER,
        ],
    ),
}

_DECODED = [*_ACCURACY, Measured("SSIM", measures.decoded, "ssim"), _NEW_DECODER]

# The rows that each figure draws, with the figures that go with them.
FIGURES = {
    "figure4": Table(
        "Figure 4: t-SNE of the features",
        _lines(
            "accuracy",
            ("NT-Xent", Row("features", "nt_xent"), "98.24"),
            ("SupCon", Row("features", "supcon"), "98.48"),
        ),
        [*_ACCURACY, *_NEW_ATTACKER],
    ),
    "figure6": Table(
        "Figure 6: reconstructions from each kind of features",
        [*TABLES["table2"].lines[:3], TABLES["table1"].lines[2], TABLES["table1"].lines[-1]],
        _DECODED,
    ),
    "figure7": Table(
        "Figure 7: reconstructions for each measure and γ", TABLES["table1"].lines[1:], _DECODED
    ),
}


def fill(table: Table, study: Study, seeds: Sequence[int], with_paper: bool) -> list[list[str]]:
    """Measures what is still missing, and returns the titles and then each line's cells."""
    columns = [column for column in table.columns if with_paper or isinstance(column, Measured)]
    cells = [["", *(column.title for column in columns)]]
    for done, line in enumerate(table.lines):
        study.progress(table.title, done, len(table.lines))
        cells.append([line.label])
        for column in columns:
            if isinstance(column, Reported):
                cells[-1].append(line.reported.get(column.key, ""))
            else:
                found = [column.measure(study, line.row, seed) for seed in seeds]
                cells[-1].append(summarise(column, found))
    study.progress(table.title, len(table.lines), len(table.lines))
    return cells


def summarise(column: Measured, found: Sequence[Arrays]) -> str:
    """The mean over the seeds and, if they differ, their standard deviation."""
    scale, digits = (100, 1) if column.percent else (1, 3)
    values, *beside = (
        scale * np.array([each[key] for each in found]) for key in (column.key, *column.beside)
    )
    if np.isnan(values).any():
        return ""
    text = f"{values.mean():z.{digits}f}"
    if np.ptp(values):
        text += f" ± {values.std(ddof=1):.{digits}f}"
    brackets = " to ".join(f"{each.mean():.{digits}f}" for each in beside)
    return f"{text} ({brackets})" if brackets else text
