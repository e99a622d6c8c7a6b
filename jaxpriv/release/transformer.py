"""Certified and erased templates as scikit-learn transformers."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxpriv._labelled import (
    TEST,
    TRAIN,
    VALIDATION,
    FeatureSet,
    LabelledSet,
    draw_parts,
    for_defence,
    values_of,
)
from jaxpriv._models.apply import finite_templates, fit_scaler, map_rows, standardise
from jaxpriv._stats.limits import Limits
from jaxpriv._stats.splits import relate_rows
from jaxpriv._training import flow
from jaxpriv._training.devices import fit_batch
from jaxpriv._training.stages import defence_stage
from jaxpriv.audit._attackers import make_views, quick_attackers
from jaxpriv.audit._attribute import Attack, combine_labels
from jaxpriv.audit._core import audit
from jaxpriv.audit._inputs import check_columns, check_indexes, number_values
from jaxpriv.audit._results import Audit
from jaxpriv.config import Config, DefenceConfig, MaxLeak, check_max_leak
from jaxpriv.errors import JaxprivError
from jaxpriv.release import Mechanism
from jaxpriv.release._erasure import prepare_flow, reader_noise, tune
from jaxpriv.release._fitting import fit_code, training_leaks, with_certificate
from jaxpriv.release._forecast import (
    check_countable,
    further_test_people,
    look_ahead,
    with_test_people,
)
from jaxpriv.release.code import codebook
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader, train_alone
from jaxpriv.release.standalone import KEY_BYTES, keyed_draws


class _Setting(NamedTuple):
    """What both transformers start from."""

    features: np.ndarray
    dataset: FeatureSet
    scaler: dict[str, np.ndarray]
    reader_params: Any
    limits: Limits
    seed: int


class _Templates(TransformerMixin, BaseEstimator):
    max_leak: Any
    random_state: Any

    __metadata_request__fit = {"private": True, "groups": True}  # noqa: RUF012

    def _start(self, X: Any, y: Any, private: Any, groups: Any, defence: DefenceConfig) -> _Setting:
        """Forgets an earlier fit, splits the people, and trains the classifier."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        features = validate_data(self, X, dtype=[np.float32, np.float64])
        check_indexes({"X": X, "y": y, "private": private, "groups": groups})
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        labelled = _labelled_set(len(features), y, private, groups, defence, seed := int(seed))
        limits = labelled.limits(_by_column(self.max_leak, list(labelled.private)))
        check_countable(labelled)
        further = further_test_people(labelled, limits, seed)
        labelled = with_test_people(labelled, further, seed)
        test, labels = labelled.rows(TEST), labelled.labels
        if obstacles := look_ahead(labelled, test, limits, defence.traits.has_bound).obstacles:
            Audit(obstacles=obstacles).judged(limits).decision.require()

        schedule = fit_batch(defence.schedule, len(labels.rows), 1)
        noise = reader_noise(len(labels.rows), features.shape[1]) * defence.traits.erases
        config = Config(defence=defence.replace(feature_noise=noise, schedule=schedule), seed=seed)
        scaled = standardise(scaler := fit_scaler(features[labels.rows]), features)
        params = train_alone(defence_stage(config, scaled, scaled, labels))["classifier"]
        dataset = FeatureSet(labelled, scaled, scaler["scale"])
        return _Setting(features, dataset, scaler, params, limits, seed)

    def _transform(self, X: ArrayLike, fitted: str) -> np.ndarray:
        check_is_fitted(self, fitted)
        features = validate_data(self, X, dtype=[np.float32, np.float64], reset=False)
        return _protect(getattr(self, fitted), self.scaler_, self.key_, features)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class CertifiedTemplates(_Templates):
    """Turns features into codewords of a finite code that keep ``y`` and hide ``private``.

    It does what ``jaxpriv train --features`` does, with quick attackers and no report. A fitted
    one holds its secret ``key_``, so guard a pickle of it as you would a run folder.

    Args:
        max_leak: The limit on the leak: one for all private columns, a list with one for each, or
            a dict by a data frame's titles. By default, a fifth of the way from chance to 1.
        random_state: Decides the split and the fit, but not the key.

    Attributes:
        codebook_: The templates that `transform` chooses among.
        bits_: The bits of detail in a template. With 0, it holds only the predicted labels.
        bounds_: The 95% upper bound on the leak of each private column, and last of several
            together. An entry is None where the people are unknown or too few.
        certificate_: Those bounds, with all that the fit found.
        test_rows_: The rows that were set aside for the certificate.
    """

    def __init__(
        self,
        max_leak: float | Sequence[float] | Mapping[str, float] | None = None,
        random_state: Any = 0,
    ) -> None:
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
        """Picks a code on 15% of the people, certifies it on 15 to 40%, and trains on the rest.

        Args:
            X: One row of features per record.
            y: The labels to keep, in one column or several.
            private: The labels to hide, likewise.
            groups: Each row's person. Pass ``range(len(X))`` if no person has two rows.

        Raises:
            LimitNotMetError: If it does not pass. The transformer then stays unfitted.
        """
        features, dataset, scaler, params, limits, seed = self._start(
            X, y, private, groups, DefenceConfig()
        )
        labelled, key = dataset.labelled, secrets.token_bytes(KEY_BYTES)
        coder, certificate = fit_code(dataset, params, limits, seed)
        tested = _protect(coder, scaler, key, features[test := labelled.rows(TEST)])
        result = with_certificate(_attack(tested, labelled, seed), certificate)
        result.judged(limits).decision.require()

        self.scaler_, self.coder_, self.key_, self.certificate_ = scaler, coder, key, certificate
        self.codebook_, self.bits_ = codebook(coder.code), coder.code.bits
        bounds = [*certificate.private.values(), certificate.joint]
        self.bounds_ = [b.bound for b in bounds if b] or [None] * len(labelled.secrets)
        self.test_rows_ = test
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """A row of ``codebook_`` for each row of features. Equal rows get equal templates."""
        return self._transform(X, "coder_")

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``y0_class0``, ``y0_class1`` and so on, then ``bit0`` and so on."""
        check_is_fitted(self, "coder_")
        bits = [f"bit{bit}" for bit in range(self.bits_)]
        return np.array(_label_names(self.coder_) + bits, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class ErasedTemplates(_Templates):
    """Turns features into real vectors that keep all that they can but ``private``.

    It does what ``jaxpriv train --features --defence erase`` does, with no report. The leak is
    measured, and has no bound. A fitted one holds its secret ``key_``, so guard a pickle of it.

    Args:
        n_components: The values in a vector, if the features have as many. The one-hot predicted
            labels of any ``y`` follow them.
        max_leak: As in `CertifiedTemplates`. Without it, the fit aims at 3 points above chance.
        random_state: Decides the split and the fit, but not the key.

    Attributes:
        audit_: The whole audit of the test people's templates.
        noise_: The noise that was chosen, in the components' mean standard deviation.
        test_rows_: The rows that were set aside for that audit.
    """

    def __init__(
        self,
        n_components: int = 64,
        *,
        max_leak: float | Sequence[float] | Mapping[str, float] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.max_leak = max_leak
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        private: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Picks the noise on 15% of the people, audits on 15 to 40%, and trains on the rest.

        Args:
            X: One row of features per record.
            y: Any labels to predict and keep, in one column or several.
            private: What to hide, likewise: classes, or quantities such as age.
            groups: Each row's person, if a person may have several.

        Raises:
            LimitNotMetError: If it does not pass. The transformer then stays unfitted.
        """
        if not isinstance(self.n_components, int | np.integer) or self.n_components < 1:
            raise JaxprivError(f"n_components must be 1 or more; got {self.n_components!r}.")
        features, dataset, scaler, params, limits, seed = self._start(
            X, y, private, groups, DefenceConfig("erase")
        )
        labelled, key = dataset.labelled, secrets.token_bytes(KEY_BYTES)
        reader, test = Reader.of(labelled, params), labelled.rows(TEST)
        schedule = fit_batch(flow.SCHEDULE, len(labelled.rows(TRAIN)), 1)
        basis, stage = prepare_flow(dataset, reader, int(self.n_components), schedule, seed)
        eraser, tried = tune(dataset, reader, basis, train_alone(stage)["flow"], limits, seed)

        def templates(rows: np.ndarray) -> np.ndarray:
            return _protect(eraser, scaler, key, features[rows])

        tested = templates(test)
        right = map_rows(eraser.predict, tested) == labelled.labels.targets[test]
        result = audit(
            tested,
            *(values_of(each, test) for each in (labelled.private, labelled.targets)),
            groups=None if labelled.groups is None else labelled.groups[test],
            max_leak=limits.columns,
            numbers={
                n: c.numbers[test] for n, c in labelled.private.items() if c.numbers is not None
            },
            in_step=True,
            originals=features[test],
            seed=seed,
            target_accuracy=dict(zip(labelled.targets, right.mean(axis=0), strict=True)),
        )
        result = result.with_training_leaks(training_leaks(templates, labelled, seed)).judged(
            limits
        )
        result.decision.require()

        self.scaler_, self.eraser_, self.key_ = scaler, eraser, key
        self.audit_ = dataclasses.replace(result, exhibits=None)
        self.noise_, self.test_rows_ = tried[-1]["noise"], test
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """A template for each row of features. Equal rows get equal templates."""
        return self._transform(X, "eraser_")

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``erased0`` and so on, then ``y0_class0``, ``y0_class1`` and so on."""
        check_is_fitted(self, "eraser_")
        labels = _label_names(self.eraser_.coder) if self.eraser_.coder else []
        return np.array([f"erased{i}" for i in range(self.eraser_.vector_size)] + labels, object)


def _protect(mechanism: Mechanism, scaler: dict, key: bytes, features: np.ndarray) -> np.ndarray:
    draws = keyed_draws(key, features, shape=mechanism.draw_shape or ())
    return finite_templates(mechanism.templates, standardise(scaler, features), draws)


def _label_names(coder: Coder) -> list[str]:
    classes = enumerate(coder.code.classes)
    return [f"y{target}_class{code}" for target, count in classes for code in range(count)]


def _labelled_set(
    rows: int, y: Any, private: Any, groups: Any, defence: DefenceConfig, seed: int
) -> LabelledSet:
    if private is None or (y is None and not defence.traits.erases):
        raise JaxprivError("fit needs y, the labels to keep, and private, those to hide.")
    named = _named("private", private), {} if y is None else _named("y", y)
    private_columns, target_columns = check_columns(*named, rows)
    private_columns = for_defence(private_columns, defence.traits.erases)
    people = None if groups is None else number_values("groups", groups, rows).codes
    everyone = np.arange(rows) if people is None else people
    split = draw_parts(np.full(rows, TRAIN, np.int8), everyone, [TEST, VALIDATION], seed)
    if not (split == TRAIN).any():
        raise JaxprivError("There are too few people to train, validate and test on.")
    return LabelledSet(target_columns, private_columns, people, split)


def _named(name: str, labels: Any) -> dict[str, np.ndarray]:
    table = np.asarray(labels, object)
    if table.ndim < 2:
        return {name: table}
    titles = list(getattr(labels, "columns", []))
    if not all(isinstance(title, str) for title in titles) or len(set(titles)) < table.shape[1]:
        titles = [f"{name}[:, {i}]" for i in range(table.shape[1])]
    return dict(zip(titles, table.T, strict=True))


def _by_column(max_leak: Any, columns: list[str]) -> MaxLeak:
    if np.ndim(max_leak) != 1:
        return check_max_leak(max_leak)
    if len(max_leak) != len(columns):
        raise JaxprivError(f"max_leak has {len(max_leak)} limits for {len(columns)} columns.")
    return check_max_leak(dict(zip(columns, max_leak, strict=True)))


def _attack(templates: np.ndarray, labelled: LabelledSet, seed: int) -> Audit:
    """Of the test rows. The quick attackers include a code's best, the look-up table."""
    test, rng = labelled.rows(TEST), np.random.default_rng(seed)
    private, targets = (values_of(each, test) for each in (labelled.private, labelled.targets))
    private_columns, target_columns = check_columns(private, targets, len(test))
    people = None if labelled.groups is None else labelled.people(test)
    rows = relate_rows(
        templates, combine_labels(private_columns | target_columns, len(test)), people
    )
    attack = Attack(templates, make_views(templates), rows, target_columns, quick_attackers)
    leaks = {name: attack.on(secret, rng) for name, secret in private_columns.items()}
    return Audit(private=leaks, joint=attack.on_all(private_columns, rng))
