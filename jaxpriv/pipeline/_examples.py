"""What a run trains on: images or features, with the labels to keep and the labels to hide."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zlib import crc32

import jax
import numpy as np

from jaxpriv._distributed import hosts
from jaxpriv._labelled import LabelledSet
from jaxpriv._progress import Progress, collect_notes
from jaxpriv.data._decoding import digest
from jaxpriv.data._labels import is_test_drawn, other_columns, split_rows
from jaxpriv.data._pixels import Preparation
from jaxpriv.data.dataset import load_dataset, read_labelled_features
from jaxpriv.errors import JaxprivError


@dataclass(frozen=True)
class Examples(LabelledSet):
    """A labelled set with its images or features.

    Attributes:
        inputs: uint8 images or, where ``preparation`` is None, features.
        are_faces: Whether these are CelebA's images, which a mirror leaves their labels.
        notes: What was left out or chosen, to be shown to the user.
        test_is_drawn: Whether the data states no test rows, so that a run may take more.
        in_step: Whether each row is known to have its own labels, and not only by position.
        feature_titles: Of the features' columns, if they have any.
        others: The cells of the table's other columns.
    """

    name: str
    inputs: np.ndarray
    preparation: Preparation | None
    fingerprint: str
    are_faces: bool
    notes: tuple[str, ...]
    test_is_drawn: bool = False
    in_step: bool = True
    feature_titles: list[str] | None = None
    others: dict[str, np.ndarray] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        """What a run records of its data. Where the files lie is no part of it."""
        return {
            "rows": len(self.inputs),
            "fingerprint": self.fingerprint,
            "preparation": self.preparation and asdict(self.preparation),
            "people_known": self.groups is not None,
            "targets": [[name, column.classes] for name, column in self.targets.items()],
            "private": list(self.private),
        } | ({"feature_titles": self.feature_titles} if self.feature_titles else {})


def load_images(
    data: str | Path | None = None,
    *,
    labels: Path | None = None,
    targets: Sequence[str] = (),
    private: Sequence[str] = (),
    group: str | None = None,
    one_row_per_person: bool = False,
    size: int | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    progress: Progress | None = None,
    on_every_host: bool = False,
) -> Examples:
    """Labelled images to train on. By default, digits: keep ``odd``, hide ``five_or_more``.

    Args:
        data: A folder or zip of images, a CelebA or MNIST download, or a TFDS name.
        labels: A table whose first column names the files.
        targets: The columns to keep.
        private: The columns to hide.
        group: The column that tells people apart. CelebA's identities load by themselves.
        one_row_per_person: States that no person has two rows.
        size: The side that images are resized to.
        seed: Draws the parts of the split that the data does not state.
        skip_bad: Leave out and count unreadable files.
        progress: Called with a task's name, how much is done and the total.
        on_every_host: States that every host makes this call, so that each decodes only a share.
    """
    name = "digits" if data is None else str(data)
    if name == "digits":
        targets = targets or [c for c in ["odd"] if c not in private]
        private = private or [c for c in ["five_or_more"] if c not in targets]
        # The secret is of the picture and not of its writer, so each picture counts as a person.
        one_row_per_person |= group is None and not (data and Path(data).exists())
    _check_roles(targets, private, group, one_row_per_person)
    dataset = load_dataset(
        data,
        labels=labels,
        columns=[*targets, *private],
        continuous=private,
        group=group,
        size=size,
        seed=seed,
        skip_bad=skip_bad,
        progress=progress,
        hosts=hosts.AllHosts() if on_every_host and jax.process_count() > 1 else None,
    )
    return Examples(
        {column: dataset.columns[column] for column in targets},
        {column: dataset.columns[column] for column in private},
        _people(dataset.groups, len(dataset.images), one_row_per_person),
        dataset.split,
        Path(name).resolve().stem,
        dataset.images,
        dataset.preparation,
        dataset.fingerprint,
        dataset.are_faces,
        dataset.notes,
        dataset.test_is_drawn,
        others=dataset.others,
    )


def load_features(
    features: str | Path,
    labels: str | Path,
    *,
    targets: Sequence[str] = (),
    private: Sequence[str],
    group: str | None = None,
    one_row_per_person: bool = False,
    seed: int = 0,
) -> Examples:
    """Features to train on. See `load_images` for the arguments.

    Rows are joined by name where both files have names, and else by position. Templates are joined
    through the ``NAME.rows.csv`` that `encode` left beside them.
    """
    _check_roles(targets, private, group, one_row_per_person)
    columns = [*targets, *private]
    with collect_notes() as notes:
        file, table, _, in_step = read_labelled_features(
            Path(features), Path(labels), columns, group, private
        )
        split = split_rows(table, seed)
    inputs = file.values if len(table.rows) == len(file.values) else file.values[table.rows]
    arrays = [inputs, split, table.groups, *(column.codes for column in table.columns.values())]
    return Examples(
        {column: table.columns[column] for column in targets},
        {column: table.columns[column] for column in private},
        _people(table.groups, len(inputs), one_row_per_person),
        split,
        Path(features).stem,
        inputs,
        None,
        digest(crc32(np.ascontiguousarray(a).data) for a in arrays if a is not None),
        False,
        tuple(notes),
        is_test_drawn(table.table),
        bool(in_step),
        file.titles,
        other_columns(table.table, [*columns, group]),
    )


def _check_roles(
    targets: Sequence[str], private: Sequence[str], group: str | None, one_row_per_person: bool
) -> None:
    if not targets and not private:
        raise JaxprivError("Name the label to keep with `targets`, and any to hide with `private`.")
    if both := [name for name in targets if name in private]:
        raise JaxprivError(f"{both[0]!r} cannot be both a target and private.")
    if group is not None and one_row_per_person:
        raise JaxprivError("Pass `group` or `one_row_per_person`, not both.")


def _people(groups: np.ndarray | None, rows: int, one_row_per_person: bool) -> np.ndarray | None:
    if not one_row_per_person:
        return groups
    if groups is not None and (people := len(np.unique(groups))) < rows:
        raise JaxprivError(
            f"`one_row_per_person` is not true: the data has {rows:,} rows of {people:,} people."
        )
    return np.arange(rows)
