"""A feature file with its labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpriv.data import celeba, templates
from jaxpriv.data.feature_tables import FeatureFile
from jaxpriv.data.features import read_feature_file
from jaxpriv.data.joining import join_rows
from jaxpriv.data.labels import Labels, select_labels
from jaxpriv.data.names import is_image_name
from jaxpriv.data.tables import read_table
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import note


class LabelledFeatures(NamedTuple):
    """All the features, and the labels of their usable rows.

    Attributes:
        images: The image behind each row, if the features say.
        in_step: True if each row is known to have its own labels. None if that is the user's word,
            and False if these may be templates that `encode` shuffled.
    """

    file: FeatureFile
    labels: Labels
    images: list[str] | None
    in_step: bool | None


def read_labelled_features(
    features: Path, labels: Path, columns: Sequence[str], group: str | None
) -> LabelledFeatures:
    """Joins them directly, or through the record that `encode` left beside templates."""
    table = read_table(labels, columns)
    table = celeba.complete(table, labels, table.likeliest_files())
    file = read_feature_file(features, table.header.__contains__)
    order = templates.read_order(features, file.values)
    are_shuffled = templates.are_marked_as_shuffled(features)
    if order is None and are_shuffled:
        raise JaxprivError(
            f"{features} holds templates in a secret order, so no table describes them row by "
            f"row. Put the {templates.order_file(features).name} that encode wrote beside them."
        )
    count, wanted = len(file.values), [*columns, *filter(None, [group])]
    if order is None:
        names, is_checked = file.names, False
        rows, by_name = join_rows(table, count, names, wanted)
    else:
        note("The templates' record says which image or row of features lies behind each.")
        names, is_checked = order.names, order.is_checked
        behind = np.arange(count) if order.rows is None else order.rows
        rows, by_name = join_rows(table, count, order.take(np.argsort(behind)).names, wanted)
        rows, by_name = rows[behind], by_name and is_checked
    in_step = True if by_name else None
    if not (by_name or is_checked) and (are_shuffled or templates.look_like_templates(file.values)):
        in_step = False
    images = next((cells for cells in names.values() if is_image_name(cells[0])), None)
    return LabelledFeatures(file, select_labels(table.take(rows), columns, group), images, in_step)
