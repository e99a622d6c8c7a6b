"""Files in, files out: the client's ``encode`` and the server's ``classify``."""

import contextlib
import csv
import functools
import itertools
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv.data.features import FEATURE_SUFFIXES, read_features
from jaxpriv.data.images import list_images, read_batches
from jaxpriv.data.numbers import is_number
from jaxpriv.data.templates import (
    Order,
    are_templates,
    checksums,
    order_file,
    read_order,
    save_templates,
)
from jaxpriv.errors import JaxprivError
from jaxpriv.models.batching import BATCH_SIZE
from jaxpriv.pipeline.model import Model, load_model
from jaxpriv.progress import Progress
from jaxpriv.runs.folder import check_out_folder

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Encoded(NamedTuple):
    """The templates, what lies behind each, and a count of skipped files.

    Attributes:
        files: Each template's image, if that is known.
        rows: Otherwise its row of the features, from 0.
    """

    templates: np.ndarray
    files: list[str] | None
    skipped: int
    rows: np.ndarray | None = None


def encode(
    run: str | Path,
    inputs: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    skip_bad: bool = False,
    keep_order: bool = False,
    progress: Progress | None = None,
) -> Encoded:
    """Writes the templates of images or features to ``out``, the only file to share.

    They go in a secret random order, which only ``NAME.rows.csv`` beside ``NAME.npy`` records.
    An earlier record is kept under a numbered name.

    Args:
        run: A finished run folder.
        inputs: A folder, a zip or image files; for a run on features, one feature file.
        out: A ``.npy`` file.
        skip_bad: Leave out and count unreadable images.
        keep_order: Do not shuffle, though the order may give secrets away.
        progress: Called with a task's name, how much is done and the total.
    """
    paths = [Path(path) for path in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    out = _output(out, ".npy", paths)
    model = load_model(run)
    model.require_passed()
    _refuse_other_file(out, "templates", are_templates)
    are_features = len(paths) == 1 and paths[0].suffix.lower() in FEATURE_SUFFIXES
    if are_features != (model.preparation is None):
        kind = "images" if are_features else "features, so it takes one feature file"
        raise JaxprivError(f"{run} cannot encode {paths[0]}: it was trained on {kind}.")
    if are_features:
        features, skipped = read_features(paths[0]), 0
        templates = model.templates(features)
        order = read_order(paths[0], features) or Order(None, np.arange(len(features)))
    else:
        templates, order, skipped = _encode_images(model, paths, skip_bad, progress)
    if not keep_order:
        # From the operating system, since the seed is no secret.
        places = np.argsort(np.frombuffer(secrets.token_bytes(8 * len(templates)), np.uint64))
        templates, order = templates[places], order.take(places)

    if order.files is None:
        behind = ["row", *map(str, np.asarray(order.rows))]
    else:  # "./" names the same file, and keeps a spreadsheet from running the name.
        behind = ["file", *("./" * n.startswith(_FORMULA_STARTS) + n for n in order.files)]
    record = order_file(out)
    with _replacing(out) as draft, _replacing(record) as record_draft:
        save_templates(draft, templates, shuffled=not keep_order)
        _write_csv(record_draft, zip(behind, ["checksum", *checksums(templates)], strict=True))
        record_draft.chmod(0o600)
        if record.exists():  # It may be the only key to templates that were sent already.
            numbered = (out.with_suffix(f".rows.{i}.csv") for i in itertools.count(1))
            record.rename(next(path for path in numbered if not path.exists()))
    return Encoded(templates, order.files, skipped, order.rows)


def classify(run: str | Path, templates: str | Path, out: str | Path) -> dict[str, np.ndarray]:
    """Writes a CSV with a row per template and a column per target, and returns the columns."""
    out = _output(out, ".csv", [Path(templates), order_file(Path(templates))])
    model = load_model(run)
    _refuse_other_file(out, "predictions", functools.partial(_are_predictions, model))
    predictions = model.predict(read_features(templates))
    columns = ([name, *values] for name, values in predictions.items())
    with _replacing(out) as draft:
        _write_csv(draft, zip(*(map(_as_text, column) for column in columns), strict=True))
    return predictions


def _encode_images(
    model: Model, paths: list[Path], skip_bad: bool, progress: Progress | None
) -> tuple[np.ndarray, Order, int]:
    assert model.preparation is not None
    images = list_images(paths)
    batches = read_batches(images, model.preparation, BATCH_SIZE, skip_bad=skip_bad)
    files: list[str] = []

    def pixels() -> Iterator[np.ndarray]:
        for names, batch in batches:
            yield batch
            files.extend(names)
            if progress is not None:
                progress("Encoding", len(files), len(images))

    templates = model.templates_of_images(pixels())
    return templates, Order(files, None), len(images) - len(files)


def _output(out: str | Path, suffix: str, inputs: Sequence[Path]) -> Path:
    out = Path(out)
    check_out_folder(out.parent)
    if out.is_dir() or out.suffix != suffix:
        raise JaxprivError(f"--out must name a {suffix} file; got {out}.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise JaxprivError(f"--out would overwrite the input {out}.")
    return out


def _refuse_other_file(out: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    if out.exists() and out.stat().st_size and not is_ours(out):
        raise JaxprivError(
            f"--out would overwrite {out}, which does not hold earlier {kind}. "
            "Remove it, or choose another name."
        )


def _are_predictions(model: Model, path: Path) -> bool:
    """Whether it has this run's targets and nothing else, each with its own classes."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = csv.reader(file)
        allowed = [set(map(_as_text, classes)) for classes in model.targets.values()]
        with contextlib.suppress(csv.Error):
            return next(rows) == list(map(_as_text, model.targets)) and all(
                len(row) == len(allowed) and all(map(set.__contains__, allowed, row))
                for row in rows
            )
    return False


def _as_text(label: str) -> str:
    """The label, behind an apostrophe if a spreadsheet would run it. Lone signs are harmless."""
    is_formula = label.startswith(_FORMULA_STARTS) and len(label) > 1 and not is_number(label)
    return f"'{label}" if is_formula else label


def _write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the place of ``path`` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)
