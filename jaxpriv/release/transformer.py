"""The certified defence as a scikit-learn transformer."""

import secrets
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxpriv.audit.inputs import check_columns, number_values
from jaxpriv.config import Config, DefenceConfig
from jaxpriv.data.splits import TEST, TRAIN, VALIDATION, draw_parts
from jaxpriv.errors import JaxprivError, LimitNotMetError
from jaxpriv.models.batching import finite_templates, fit_scaler, standardise
from jaxpriv.release.certification import certify_code, failure, name_secrets
from jaxpriv.release.choice import check_can_certify, choose_code
from jaxpriv.release.code import codebook
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader, train_alone
from jaxpriv.release.standalone import KEY_BYTES, keyed_draws
from jaxpriv.release.study import Study
from jaxpriv.training.defence import read_classes
from jaxpriv.training.devices import fit_batch
from jaxpriv.training.stages import Labels, defence_stage
from jaxpriv.training.state import Columns


class CertifiedTemplates(TransformerMixin, BaseEstimator):
    """Turns features into words of a finite code that keep ``y`` and hide ``private``.

    It does what ``jaxpriv train --features`` does, without the audit and the report. A fitted
    one holds its secret ``key_``, so guard a pickle of it as you would a run folder.

    Args:
        max_leak: What the certificate must show. By default, the leak is held near chance.
        random_state: Decides the split and the fit, but not the key.

    Attributes:
        codebook_: The templates that `transform` chooses among.
        bits_: The bits of detail in a template. With 0, it holds only the predicted labels.
        bounds_: The 95% upper bound on the leak of each private column, and last of several
            together. An entry is None where the people are unknown or too few.
        test_rows_: The rows that were set aside for the certificate.
    """

    __metadata_request__fit = {"private": True, "groups": True}  # noqa: RUF012

    def __init__(self, max_leak: float | None = None, random_state: int = 0) -> None:
        self.max_leak = max_leak
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        private: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Trains on 70% of the people, picks a code on 15%, and certifies it on the rest.

        Args:
            X: One row of features per record.
            y: The labels to keep, in one column or several.
            private: The labels to hide, likewise.
            groups: Each row's person. Pass ``range(len(X))`` if no person has two rows.

        Raises:
            LimitNotMetError: If the code misses its budget. The transformer then stays unfitted.
        """
        self.__dict__.pop("coder_", None)
        features = validate_data(self, X, dtype=[np.float32, np.float64])
        if y is None or private is None:
            raise JaxprivError("fit needs y, the labels to keep, and private, those to hide.")
        hidden, kept = check_columns(_named("private", private), _named("y", y), len(features))
        people = None if groups is None else number_values("groups", groups, len(features)).codes
        split = np.full(len(features), TRAIN, np.int8)
        everyone = np.arange(len(features)) if people is None else people
        split = draw_parts(split, everyone, [TEST, VALIDATION], self.random_state)
        if not (split == TRAIN).any():
            raise JaxprivError("There are too few people to train, validate and test on.")
        codes = [np.column_stack([c.codes for c in some.values()]) for some in (kept, hidden)]
        classes = [tuple(len(c.classes) for c in some.values()) for some in (kept, hidden)]
        labels = Labels(codes[0], codes[1], Columns(*classes), np.flatnonzero(split == TRAIN))
        check_can_certify(labels.columns, people is not None, self.max_leak)
        schedule = fit_batch(DefenceConfig.schedule, len(labels.rows), 1)
        settings = DefenceConfig(feature_noise=0.0, schedule=schedule, max_leak=self.max_leak)
        config = Config(defence=settings, seed=self.random_state)

        scaler = fit_scaler(features[labels.rows])
        scaled = standardise(scaler, features)
        params = train_alone(defence_stage(config, scaled, scaled, labels))["classifier"]
        reader = Reader(params, read_classes(settings, labels.columns))
        study = Study(scaled, scaler["scale"], *labels[:3], people, split)
        choice = choose_code(study, reader, self.max_leak, config.seed)
        coder = Coder(reader, choice.chosen.code)
        bounds = certify_code(study, coder, self.max_leak, config.seed)
        names = name_secrets(list(hidden))
        if reason := failure(choice, dict(zip(names, bounds, strict=False)), self.max_leak):
            raise LimitNotMetError(reason)

        self.scaler_, self.coder_, self.key_ = scaler, coder, secrets.token_bytes(KEY_BYTES)
        self.codebook_, self.bits_ = codebook(coder.code), coder.code.bits
        self.bounds_ = [each.bound for each in bounds] or [None] * len(names)
        self.test_rows_ = study.rows(TEST)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """A row of ``codebook_`` for each row of features. Equal rows get equal templates."""
        check_is_fitted(self, "coder_")
        features = validate_data(self, X, dtype=[np.float32, np.float64], reset=False)
        scaled, draws = standardise(self.scaler_, features), keyed_draws(self.key_, features)
        return finite_templates(self.coder_.templates, scaled, draws)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``y0_class0``, ``y0_class1`` and so on, then ``bit0`` and so on."""
        check_is_fitted(self, "coder_")
        classes = enumerate(self.coder_.code.classes)
        labels = [f"y{target}_class{code}" for target, count in classes for code in range(count)]
        return np.array([*labels, *(f"bit{bit}" for bit in range(self.bits_))], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.non_deterministic = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _named(name: str, labels: ArrayLike) -> dict[str, np.ndarray]:
    table = np.asarray(labels, object)
    return (
        {f"{name}[:, {i}]": c for i, c in enumerate(table.T)} if table.ndim > 1 else {name: table}
    )
