"""Lines up a feature file with its labels, in order or through the order that `encode` recorded."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv.data import templates
from jaxpriv.data.features import Keys, read_keyed_features
from jaxpriv.data.labels import Labels, read_labels
from jaxpriv.errors import JaxprivError


class LabelledFeatures(NamedTuple):
    """All the features, and the labels of their usable rows.

    Attributes:
        files: The image behind each row, if that was recorded.
        keys: The columns of the feature file that name its rows.
        in_step: True if each row is known to have its own labels. None if that is the user's word,
            and False if these may be templates that `encode` shuffled.
    """

    features: np.ndarray
    labels: Labels
    files: list[str] | None
    keys: Keys
    in_step: bool | None


def read_labelled_features(
    features: Path, labels: Path, columns: Sequence[str], group: str | None
) -> LabelledFeatures:
    x, keys = read_keyed_features(features)
    order = templates.read_order(features, x)
    are_shuffled = templates.are_marked_as_shuffled(features)
    if order is None and are_shuffled:
        raise JaxprivError(
            f"{features} holds templates in a secret order, so no table describes them row by "
            f"row. Put the {templates.order_file(features).name} that encode wrote beside them."
        )
    unread = [name for name, cells in keys.items() if not cells]
    keys = {title: cells for title, cells in keys.items() if cells}
    files, places, is_checked = order or (None, None, False)
    table = read_labels(
        labels, columns, group=group, rows=len(x), names=files, order=places, keys=keys
    )
    notes = [f"The feature file's array {name!r} was neither read nor attacked." for name in unread]
    if order is not None:
        notes += [
            f"Labels were joined to the templates by {'file name' if files else 'row number'}."
        ]
    table = dataclasses.replace(table, notes=(*table.notes, *notes))
    in_step = None
    # Row numbers lead back to the features, which were in step by the user's word alone.
    if (is_checked and files) or table.agree_with_keys:
        in_step = True
    elif not is_checked and (are_shuffled or templates.look_like_templates(x)):
        in_step = False
    return LabelledFeatures(x, table, files, keys, in_step)
