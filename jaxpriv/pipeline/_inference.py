"""Files in, files out: the client's ``encode`` and the server's ``classify``."""

import functools
import itertools
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv._io import Output, check_out_folder
from jaxpriv._models.apply import BATCH_SIZE
from jaxpriv._progress import Progress
from jaxpriv.data._cells import is_number
from jaxpriv.data._decoding import read_batches
from jaxpriv.data._images import list_files
from jaxpriv.data._templates import (
    Order,
    are_templates,
    is_formula,
    order_file,
    read_csv,
    read_order,
    write_csv,
    write_order,
    write_templates,
)
from jaxpriv.data.features import (
    FEATURE_SUFFIXES,
    in_trained_order,
    read_feature_file,
    read_features,
)
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._model import Model, load_model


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
    record = order_file(out)  # An earlier one is kept, whatever it holds.
    output = Output(
        "earlier templates",
        (out, record),
        lambda path: path == record or are_templates(path, model.template_size, model._form),
    )
    are_features = len(paths) == 1 and paths[0].suffix.lower() in FEATURE_SUFFIXES
    if are_features != (model.preparation is None):
        kind = "images" if are_features else "features, so it takes one feature file"
        raise JaxprivError(f"{run} cannot encode {paths[0]}: it was trained on {kind}.")
    if are_features:
        templates, order, skipped = *_encode_features(model, paths[0]), 0
    else:
        templates, order, skipped = _encode_images(model, paths, skip_bad, progress)
    if not keep_order:
        # From the operating system, since the seed is no secret.
        places = np.argsort(np.frombuffer(secrets.token_bytes(8 * len(templates)), np.uint64))
        templates, order = templates[places], order.take(places)
    if record.exists():  # It may be the only key to templates that were sent already.
        numbered = (out.with_suffix(f".rows.{i}.csv") for i in itertools.count(1))
        shutil.copy2(record, next(path for path in numbered if not path.exists()))
    output.write(
        lambda file: write_templates(file, templates, shuffled=not keep_order),
        lambda file: write_order(file, order, templates),
    )
    return Encoded(templates, order.files, skipped, order.rows)


def classify(run: str | Path, templates: str | Path, out: str | Path) -> dict[str, np.ndarray]:
    """Writes a CSV with a row per template and a column per target, and returns the columns."""
    out = _output(out, ".csv", [Path(templates), order_file(Path(templates))])
    model = load_model(run)
    if not model.targets:
        raise JaxprivError(f"{run} has no target to predict.")
    output = Output("earlier predictions", (out,), functools.partial(_are_predictions, model))
    predictions = model.predict(read_features(templates))
    columns = {_as_text(name): list(map(_as_text, labels)) for name, labels in predictions.items()}
    output.write(lambda file: write_csv(file, columns))
    return predictions


def _encode_features(model: Model, path: Path) -> tuple[np.ndarray, Order]:
    trained = model.feature_titles
    found = read_feature_file(path, lambda title: bool(trained and title not in trained))
    templates = model.templates(in_trained_order(path, found, trained))
    return templates, read_order(path, found.values) or Order(
        found.names, np.arange(len(templates))
    )


def _encode_images(
    model: Model, paths: list[Path], skip_bad: bool, progress: Progress | None
) -> tuple[np.ndarray, Order, int]:
    assert model.preparation is not None
    listed = list_files(paths)
    images = listed.without_other_files()
    batches = read_batches(images, model.preparation, BATCH_SIZE, skip_bad=skip_bad)
    files: list[str] = []

    def pixels() -> Iterator[np.ndarray]:
        for names, batch in batches:
            yield batch
            files.extend(names)
            if progress is not None:
                progress("Encoding", len(files), len(images))

    templates = model.templates_of_images(pixels())
    return templates, Order({"file": files}, None), len(listed) - len(files)


def _output(out: str | Path, suffix: str, inputs: Sequence[Path]) -> Path:
    out = Path(out)
    check_out_folder(out.parent)
    if out.is_dir() or out.suffix != suffix:
        raise JaxprivError(f"`out` must name a {suffix} file; got {out}.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise JaxprivError(f"`out` would overwrite the input {out}.")
    return out


def _are_predictions(model: Model, path: Path) -> bool:
    """Whether it has this run's targets and nothing else, each with its own classes."""
    header, *rows = read_csv(path)
    allowed = [set(map(_as_text, classes)) for classes in model.targets.values()]
    return header == list(map(_as_text, model.targets)) and all(
        len(row) == len(allowed) and all(map(set.__contains__, allowed, row)) for row in rows
    )


def _as_text(label: str) -> str:
    """The label, behind an apostrophe if a spreadsheet would run it. Lone signs are harmless."""
    return f"'{label}" if is_formula(label) and len(label) > 1 and not is_number(label) else label
