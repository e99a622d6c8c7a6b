"""The certified default on CelebA, against no defence, LEACE, Algorithm 1 and PASS's figures.

    python experiments/certified_celeba.py CELEBA_FOLDER [male] [pass] [--work FOLDER]

Each encoder is trained once, with the quick preset, and its features are kept in the work folder.
The held-out people are then halved at random five times. One half balances and picks the code; the
other gives the certificate, and is attacked by the whole audit. Figures are means over the five.
"""

import argparse
import dataclasses
import io
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

from jaxpriv import pipeline
from jaxpriv.audit import Audit, audit
from jaxpriv.cli.startup import start_jax
from jaxpriv.config import Config, Defence, preset
from jaxpriv.data.splits import TEST, TRAIN, VALIDATION
from jaxpriv.models.batching import fit_scaler, in_batches, standardise
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import encode_pixels
from jaxpriv.release.certification import certify_code
from jaxpriv.release.choice import choose_code
from jaxpriv.release.code import Code, read_labels
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader, train_alone
from jaxpriv.release.study import Study
from jaxpriv.stats.look_up import leak_of_several
from jaxpriv.stats.splits import first_rows
from jaxpriv.training import defence
from jaxpriv.training.stages import Labels, defence_stage

SPLITS = 5
OTHERS = {"Mouth_Slightly_Open": 0.67, "Attractive": 0.58, "High_Cheekbones": 0.87}  # PASS's.


@dataclasses.dataclass(frozen=True)
class Task:
    examples: Examples
    labels: Labels
    work: Path

    @classmethod
    def load(cls, data: Path, targets: list[str], private: str, work: Path) -> "Task":
        examples = pipeline.load_images(data, targets=targets, private=[private])
        return cls(examples, examples.labels(), work)

    def features(self, kind: Defence) -> tuple[np.ndarray, np.ndarray]:
        """Standardised features, and their spreads, from the encoder that goes with a defence."""
        if not (file := self.run(kind).with_suffix(".npy")).exists():
            pipeline.train(self.examples, preset("quick", kind), self.run(kind))
            np.save(file, self.encode(kind, self.examples.inputs))
        scaler = fit_scaler((features := np.load(file))[self.labels.rows])
        return standardise(scaler, features), scaler["scale"]

    def run(self, kind: Defence) -> Path:
        return self.work / "-".join([*self.examples.targets, kind])

    def encode(self, kind: Defence, images: np.ndarray) -> np.ndarray:
        model = pipeline.load_model(self.run(kind))
        return encode_pixels(model.config, model.weights["encoder"], in_batches(images))

    def second_stage(self, config: Config, features: np.ndarray) -> dict:
        return train_alone(defence_stage(config, features, self.examples.inputs, self.labels))

    def defend(self, config: Config, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The templates and predictions of one of the paper's defences."""
        params, classes = self.second_stage(config, features), self.labels.columns.targets
        templates = np.asarray(defence.obfuscate(config.defence, params, features))
        guesses = defence.best_classes(config.defence, classes, params, templates)
        return templates, np.asarray(guesses)

    def studies(self) -> Iterator[tuple[int, Study, Reader]]:
        (features, spreads), config = self.features("certified"), preset()
        params = self.second_stage(config, features)["classifier"]
        reader = Reader(params, defence.read_classes(config.defence, self.labels.columns))
        split, people = self.examples.split, self.examples.groups
        for seed in range(SPLITS):
            held_out = np.random.default_rng(seed).permutation(np.unique(people[split != TRAIN]))
            half = np.where(np.isin(people, held_out[::2]), VALIDATION, TEST)
            halved = np.where(split == TRAIN, TRAIN, half)
            print(f"Split {seed + 1} of {SPLITS}", file=sys.stderr)
            yield seed, Study(features, spreads, *self.labels[:3], people, halved), reader


def release(study: Study, reader: Reader, code: Code, seed: int) -> tuple[np.ndarray, np.ndarray]:
    draws = np.random.default_rng(seed).random(len(study.split), np.float32)
    templates = np.asarray(Coder(reader, code).templates(study.features, draws))
    return templates, np.asarray(read_labels(code.classes, templates))


def attack(
    study: Study, templates: np.ndarray, *, told: bool = True, images: np.ndarray | None = None
) -> Audit:
    """The whole audit on the test people, whose targets the attackers are ``told`` or not."""
    rows = study.rows(TEST)
    targets = {str(i): column for i, column in enumerate(study.targets[rows].T) if told}
    return audit(
        templates[rows],
        {"secret": study.private[rows, 0]},
        targets,
        groups=study.groups[rows],
        images=None if images is None else images[rows],
        target_accuracy=dict.fromkeys(targets, 0.0),
    )


def gain(study: Study, guesses: np.ndarray, truth: np.ndarray) -> float:
    """Accuracy on the test people, less that of the commonest answer."""
    rows = study.rows(TEST)
    return np.mean(guesses[rows] == truth[rows]) - np.bincount(truth[rows]).max() / len(rows)


def certificate(study: Study, reader: Reader, code: Code, seed: int) -> dict[str, float]:
    (found,) = certify_code(study, Coder(reader, code), None, seed)
    return {"bound": found.bound, "five photos": found.leak_of_five, "bits": code.bits / 100}


def copies(task: Task, study: Study, coder: Coder, seed: int) -> dict[str, float]:
    """The leak from five JPEG copies of one photo, and from its words' exact chances."""

    def saved_again(row: int, quality: int) -> np.ndarray:
        Image.fromarray(task.examples.inputs[row]).save(
            file := io.BytesIO(), "JPEG", quality=quality
        )
        return np.asarray(Image.open(file))

    test, qualities = study.rows(TEST), (99, 95, 90, 85, 80)
    rows = test[first_rows(study.people(test))]
    images = np.array([saved_again(row, quality) for row in rows for quality in qualities])
    scaler = pipeline.load_model(task.run("certified")).weights["scaler"]
    chances = coder.all_chances(standardise(scaler, task.encode("certified", images)))
    (cells,) = study.secrets(rows.repeat(len(qualities)))
    exact = np.log(coder.all_chances(study.features) + 1e-4)  # What endless copies would show.
    return {
        "five copies": leak_of_several(chances, cells, len(qualities), np.random.default_rng(seed)),
        "endless copies": attack(study, exact).private["secret"].leak,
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

    task = Task.load(data, ["Male"], "Young", work)
    features, train = task.features("none")[0], task.labels.rows
    secret = torch.tensor(task.labels.private[train, 0])
    eraser = LeaceEraser.fit(torch.tensor(features[train]), secret)
    none = preset("quick", "none")
    peers = {
        "No defence": task.defend(none, features),
        "LEACE": task.defend(none, eraser(torch.tensor(features)).numpy()),
    }
    for weight in (1.0, 10.0):
        config = preset("quick", "attribute")
        config = config.replace(defence=config.defence.replace(attribute_weight=weight))
        peers[f"Algorithm 1, γ = {weight:g}"] = task.defend(config, task.features("attribute")[0])

    rows = defaultdict(list)
    for seed, study, reader in task.studies():
        choice, test = choose_code(study, reader, None, seed), study.rows(TEST)
        codes = {"Predicted labels": choice.tried[0].code, "Certified": choice.chosen.code}
        ours = {name: release(study, reader, code, seed) for name, code in codes.items()}
        for name, (templates, guesses) in (peers | ours).items():
            images = task.examples.inputs if name == "Certified" else None
            result = attack(study, templates, images=images)
            row = {"Male": np.mean(guesses[test] == study.targets[test])}
            row["leak"] = result.private["secret"].leak
            if drawn := result.reconstruction:
                row |= {"SSIM": drawn.ssim, "floor": drawn.ssim_floor}
            if name in codes:
                row |= certificate(study, reader, codes[name], seed)
            if name == "Certified":
                row |= copies(task, study, Coder(reader, codes[name]), seed)
            rows[name].append(row)
    show(rows)


def against_pass(data: Path, work: Path) -> None:
    task = Task.load(data, ["Smiling", "Young"], "Male", work)
    others = pipeline.load_images(data, targets=list(OTHERS)).targets
    unprotected = task.defend(preset("quick", "none"), task.features("none")[0])

    def gains(study: Study, templates: np.ndarray, guesses: np.ndarray) -> dict[str, float]:
        kept = zip(task.examples.targets, guesses.T, study.targets.T, strict=True)
        found = {name: gain(study, guess, truth) for name, guess, truth in kept}
        known = study.split != TEST
        for name, column in others.items():
            probe = LogisticRegression(max_iter=300).fit(templates[known], column.codes[known])
            found[name] = gain(study, probe.predict(templates), column.codes)
        return found

    def secret_gain(study: Study, templates: np.ndarray) -> float:
        blind = attack(study, templates, told=False).private["secret"]
        return blind.accuracy - blind.majority_share

    rows = defaultdict(list)
    for seed, study, reader in task.studies():
        whole = gains(study, *unprotected) | {"Male": secret_gain(study, unprotected[0])}
        rows["Unprotected gains"].append(whole)
        choice = choose_code(study, reader, None, seed)
        richest = choice.tried[-1].code
        codes = {"Certified": choice.chosen.code, "Predicted labels": choice.tried[0].code}
        codes |= {f"{bits} bits": richest.first_bits(bits) for bits in (0, 1, 2, 4, 6)}
        for name, code in codes.items():
            templates, guesses = release(study, reader, code, seed)
            found = gains(study, templates, guesses)
            if name == "Certified":
                found["Male"] = secret_gain(study, templates)
            row = {column: value / whole[column] for column, value in found.items()}
            row["leak"] = attack(study, templates).private["secret"].leak
            rows[name].append(row | certificate(study, reader, code, seed))
    show(rows)
    plot({name: splits for name, splits in rows.items() if name.endswith("bits")}, work)


def plot(rows: dict[str, list[dict[str, float]]], work: Path) -> None:
    def means(key: str) -> list[float]:
        return [100 * np.mean([each[key] for each in splits]) for splits in rows.values()]

    figure, axes = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for axis, key, title in zip(axes, ("leak", "bound"), ("Measured", "Certified"), strict=True):
        for name, of_pass in OTHERS.items():
            (line,) = axis.plot(means(key), means(name), "o", label=name)
            axis.axhline(100 * of_pass, color=line.get_color(), linewidth=0.7)
        for name, x, y in zip(rows, means(key), means("Attractive"), strict=True):
            axis.annotate(name.split()[0], (x, y), (3, -9), textcoords="offset points", fontsize=7)
        axis.set_xlabel(f"{title} leak of Male (%)")
    axes[0].set_ylabel("Gain kept (%). Lines: PASS")
    figure.suptitle("Codes with 0 to 6 bits of detail", fontsize=10)
    axes[1].legend(fontsize=8)
    figure.savefig(work / "certified-trade-off.png", dpi=100)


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
