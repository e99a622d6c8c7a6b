"""The certified default on CelebA, against no defence, LEACE, Algorithm 1 and PASS's figures.

    python experiments/certified_celeba.py CELEBA_FOLDER [male] [pass] [--work FOLDER]

Each setting is first trained by `pipeline.train` with default settings, on the official split.
The held-out people are then halved at random five times, and the same function runs on each halving
from that encoder. One half balances and picks the code; the other gives the certificate, and is
attacked by the whole audit. Figures are means over the five. Runs resume in the work folder.
"""

import argparse
import dataclasses
import functools
import io
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

from jaxpriv import pipeline
from jaxpriv._labelled import TEST, TRAIN, VALIDATION, FeatureSet, LabelledSet
from jaxpriv._models.apply import in_batches, standardise
from jaxpriv._stats.splits import first_rows
from jaxpriv._training import defence
from jaxpriv._training.stages import defence_stage
from jaxpriv.audit import Audit, audit
from jaxpriv.audit._results import AttributeLeak
from jaxpriv.cli._startup import start_jax
from jaxpriv.config import Config, Defence, preset
from jaxpriv.pipeline._examples import Examples
from jaxpriv.pipeline._model import encode_pixels
from jaxpriv.pipeline._training import Trained
from jaxpriv.release._fitting import fit_code, leak_of_several
from jaxpriv.release.code import read_labels
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import train_alone

SPLITS = 5
OTHERS = {"Mouth_Slightly_Open": 0.67, "Attractive": 0.58, "High_Cheekbones": 0.87}  # PASS's.
LOOSE_LIMIT = 0.75

Shared = tuple[np.ndarray, np.ndarray]  # Every row's template, and its predicted targets.


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    examples: Examples
    work: Path

    def run(self, name: str) -> Path:
        return self.work / "-".join([*self.examples.targets, name])

    def population(self, split: np.ndarray) -> LabelledSet:
        return LabelledSet(
            self.examples.targets, self.examples.private, self.examples.groups, split
        )

    @functools.cache  # noqa: B019
    def train(self, kind: Defence) -> Trained:
        trained = pipeline.train(self.examples, out=self.run(kind), defence=kind)
        print(f"{trained.folder.name}, on the official split:", end=" ")
        show({"passed" if trained.audit.passed else "no pass": [figures_of(trained.audit)]})
        return trained

    def encode(self, kind: Defence, images: np.ndarray) -> np.ndarray:
        """Standardised features, from the encoder that goes with a defence."""
        model = self.train(kind).model
        features = encode_pixels(model.config, model.weights["encoder"], in_batches(images))
        return standardise(model.weights["scaler"], features)

    @functools.cache  # noqa: B019
    def features(self, kind: Defence) -> np.ndarray:
        return self.encode(kind, self.examples.inputs)

    def defend(self, config: Config, features: np.ndarray) -> Shared:
        """With one of the paper's defences."""
        labels = self.population(self.examples.split).labels
        params = train_alone(defence_stage(config, features, self.examples.inputs, labels))
        templates = np.asarray(defence.obfuscate(config.defence, params, features))
        guesses = defence.best_classes(config.defence, labels.columns.targets, params, templates)
        return templates, np.asarray(guesses)

    def halvings(self) -> Iterator[tuple[LabelledSet, Trained]]:
        encoder, split, people = preset().encoder, self.examples.split, self.examples.groups
        frozen = encoder.replace(
            init=str(self.train("certified").folder),
            schedule=encoder.schedule.replace(epochs=0, min_steps=0),
        )
        config = Config(frozen, preset().defence.replace(rivals=False))
        for seed in range(SPLITS):
            held_out = np.random.default_rng(seed).permutation(np.unique(people[split != TRAIN]))
            half = np.where(np.isin(people, held_out[::2]), VALIDATION, TEST)
            halved = np.where(split == TRAIN, TRAIN, half)
            print(f"Split {seed + 1} of {SPLITS}", file=sys.stderr)
            examples = dataclasses.replace(self.examples, split=halved)
            yield self.population(halved), pipeline.train(examples, config, self.run(f"{seed}"))


def figures_of(result: Audit) -> dict[str, float]:
    (found,), drawn = result.private.values(), result.reconstruction
    row = {name: score.accuracy for name, score in result.target.items()}
    row |= {"leak": found.leak, "SSIM": drawn.ssim, "floor": drawn.ssim_floor}
    if result.code:
        (certified,) = result.code["private"].values()
        row |= {"bound": found.bound, "training rows": found.training_leak, "passed": result.passed}
        row |= {"five photos": certified["leak_of_five"], "bits": result.code["bits"] / 100}
    return row


def release(coder: Coder, features: np.ndarray) -> Shared:
    draws = np.random.default_rng(0).random(len(features), np.float32)
    templates = np.asarray(coder.templates(features, draws))
    return templates, np.asarray(read_labels(coder.code.classes, templates))


def predicted_labels(coder: Coder, features: np.ndarray) -> Shared:
    """The reader's best guesses, which nothing has balanced."""
    logits = coder.reader.read(features)[: len(coder.code.classes)]
    guesses = np.column_stack([each.argmax(axis=1) for each in logits])
    return guesses.astype(np.float32), guesses


def attack(population: LabelledSet, templates: np.ndarray, *, told: bool = True) -> AttributeLeak:
    """The whole audit on the test people, whose targets the attackers are ``told`` or not."""
    rows, labels = population.rows(TEST), population.labels
    targets = {str(i): column for i, column in enumerate(labels.targets[rows].T) if told}
    return audit(
        templates[rows],
        {"secret": labels.private[rows, 0]},
        targets,
        groups=population.groups[rows],
        target_accuracy=dict.fromkeys(targets, 0.0),
    ).private["secret"]


def gain(population: LabelledSet, guesses: np.ndarray, truth: np.ndarray) -> float:
    """Accuracy on the test people, less that of the commonest answer."""
    rows = population.rows(TEST)
    return np.mean(guesses[rows] == truth[rows]) - np.bincount(truth[rows]).max() / len(rows)


def copies(task: Task, population: LabelledSet, coder: Coder) -> dict[str, float]:
    """The leak from five JPEG copies of one photo, and from its words' exact chances."""

    def saved_again(row: int, quality: int) -> np.ndarray:
        Image.fromarray(task.examples.inputs[row]).save(
            file := io.BytesIO(), "JPEG", quality=quality
        )
        return np.asarray(Image.open(file))

    test, qualities = population.rows(TEST), (99, 95, 90, 85, 80)
    photos = test[first_rows(population.people(test))]
    images = np.array([saved_again(row, quality) for row in photos for quality in qualities])
    chances, rows = coder.all_probabilities(task.encode("certified", images)), photos.repeat(5)
    known = population.labels.targets[rows], np.arange(len(rows))
    cells, rng = population.cells(*population.secrets, rows), np.random.default_rng(0)
    exact = np.log(
        coder.all_probabilities(task.features("certified")) + 1e-4
    )  # What endless ones show.
    return {
        "five copies": leak_of_several(coder.code, chances, *known, cells, 5, rng),
        "endless copies": attack(population, exact).leak,
    }


def show(rows: dict[str, list[dict[str, float]]]) -> None:
    for name, splits in rows.items():
        columns = {key: 100 * np.array([each[key] for each in splits]) for key in splits[0]}
        figures = (
            f"{k} {v.mean():.1f} ({v.min():.1f} to {v.max():.1f})" for k, v in columns.items()
        )
        print(f"{name}: {', '.join(figures)}", flush=True)


def keep_male(data: Path, work: Path) -> None:
    import torch
    from concept_erasure import LeaceEraser

    task = Task(pipeline.load_images(data, targets=["Male"], private=["Young"]), work)
    task.train("certified")
    features, train = task.features("none"), task.examples.split == TRAIN
    secret = torch.tensor(task.examples.private["Young"].codes[train])
    eraser = LeaceEraser.fit(torch.tensor(features[train]), secret)
    none = preset("quick", "none")
    peers = {
        "No defence": task.defend(none, features),
        "LEACE": task.defend(none, eraser(torch.tensor(features)).numpy()),
    }
    for weight in (1.0, 10.0):
        config = preset("quick", "attribute")
        config = config.replace(defence=config.defence.replace(attribute_weight=weight))
        peers[f"Algorithm 1, γ = {weight:g}"] = task.defend(config, task.features("attribute"))

    rows = defaultdict(list)
    for population, trained in task.halvings():
        coder, test = trained.model.mechanism, population.rows(TEST)
        plain = {"Predicted labels": predicted_labels(coder, task.features("certified"))}
        for name, (templates, guesses) in (peers | plain).items():
            accuracy = np.mean(guesses[test] == population.labels.targets[test])
            rows[name].append({"Male": accuracy, "leak": attack(population, templates).leak})
        rows["Certified"].append(figures_of(trained.audit) | copies(task, population, coder))
    show(rows)


def against_pass(data: Path, work: Path) -> None:
    task = Task(pipeline.load_images(data, targets=["Smiling", "Young"], private=["Male"]), work)
    others = pipeline.load_images(data, targets=list(OTHERS)).targets
    features = task.features("certified")
    unprotected = task.defend(preset("quick", "none"), task.features("none"))

    def gains(population: LabelledSet, templates: np.ndarray, guesses: np.ndarray) -> dict:
        kept = zip(population.targets.items(), guesses.T, strict=True)
        found = {name: gain(population, guess, truth.codes) for (name, truth), guess in kept}
        known = population.split != TEST
        for name, column in others.items():
            probe = LogisticRegression(max_iter=300).fit(templates[known], column.codes[known])
            found[name] = gain(population, probe.predict(templates), column.codes)
        blind = attack(population, templates, told=False)
        return found | {"Male": blind.accuracy - blind.majority_share}

    rows = defaultdict(list)
    for population, trained in task.halvings():
        whole, (weights, coder) = (
            gains(population, *unprotected),
            (trained.model.weights, trained.model.mechanism),
        )
        rows["Unprotected gains"].append(whole)
        rows["Certified, as its run reports"].append(figures_of(trained.audit))
        study = FeatureSet(population, features, weights["scaler"]["scale"])
        loose, certificate = fit_code(study, coder.reader.params, population.limits(LOOSE_LIMIT), 0)
        ways = {
            "Certified": release(coder, features),
            "Predicted labels": predicted_labels(coder, features),
            f"--max-leak {LOOSE_LIMIT}": release(loose, features),
        }
        for name, shared in ways.items():
            row = {key: value / whole[key] for key, value in gains(population, *shared).items()}
            rows[name].append(row | {"leak": attack(population, shared[0]).leak})
        rows[name][-1] |= {
            "bound": certificate.private["Male"].bound,
            "bits": loose.code.bits / 100,
        }
    show(rows)


if __name__ == "__main__":
    parts = {"male": keep_male, "pass": against_pass}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help="male, pass or, by default, both")
    parser.add_argument("--work", type=Path, default=Path("runs/certified"))
    options = parser.parse_args()
    start_jax()
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.parts or parts:
        parts[part](options.data, options.work)
