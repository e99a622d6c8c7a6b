"""One small run on image files, and all that a user does with it."""

import csv
import json
import shutil
import signal

import jax
import numpy as np
import pytest
from PIL import Image

from jaxpriv import pipeline
from jaxpriv._models import resnet
from jaxpriv._training.loop import Stopped
from jaxpriv.config import Augmentation, Schedule, preset
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import _encoder
from jaxpriv.pipeline._model import encode_pixels
from jaxpriv.release import standalone

pytestmark = pytest.mark.slow
QUICK = preset(defence="both")
CONFIG = QUICK.replace(
    encoder=QUICK.encoder.replace(schedule=Schedule(8, 16, "muon", 0.01, 0.1)),
    defence=QUICK.defence.replace(schedule=Schedule(10, 16, "adamw", 0.01, 0.0)),
)
# Two of the ten test rows have the wrong label.
WRONG = {"108.png", "109.png"}


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    (home / "images").mkdir()
    lines = ["file,colour,coin,split"]
    for i in range(110):
        name, pixels = f"{i}.png", rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., i % 2] += 150
        Image.fromarray(pixels).save(home / "images" / name)
        split = "train" if i < 80 else "validation" if i < 100 else "test"
        lines.append(f"{name},{['red', 'green'][(i + (name in WRONG)) % 2]},{i // 2 % 2},{split}")
    (home / "labels.csv").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPRIV_CACHE", str(home / "cache"))
        patch.setitem(resnet._LAYOUTS, "tiny", resnet._Layout((1,), (8,)))  # Compiles quickly.
        yield home


def load(home):
    return pipeline.load_images(
        home / "images", labels=home / "labels.csv", targets=["colour"], private=["coin"], size=8
    )


@pytest.fixture(scope="module")
def trained(home):
    """Stopped on one device within the first stage, and resumed on four."""

    def stop(task, done, total):
        if done == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Stopped):
        pipeline.train(load(home), CONFIG, home / "run", devices=jax.devices()[:1], progress=stop)
    with pytest.raises(JaxprivError, match="has not finished"):
        pipeline.load_model(home / "run")
    return pipeline.train(load(home), CONFIG, home / "run", devices=jax.devices()[:4])


def test_each_test_row_counts_once(trained):
    figures = json.loads((trained.folder / "audit.json").read_text())
    assert figures["target"]["colour"]["accuracy"] == 0.8
    assert figures["data"]["rows"] == 30
    assert "adversary_loss" not in (trained.folder / "report.html").read_text() + str(figures)


def test_encode_shuffles_in_secret_and_classify_gives_the_users_labels(home, trained, tmp_path):
    first = pipeline.encode(trained.folder, home / "images", tmp_path / "t.npy")
    second = pipeline.encode(trained.folder, home / "images", tmp_path / "t.npy")
    files = [row["file"] for row in read_csv(tmp_path / "t.rows.csv")]
    assert files == second.files != first.files
    assert [row["file"] for row in read_csv(tmp_path / "t.rows.1.csv")] == first.files
    templates = np.load(tmp_path / "t.npy")
    assert (templates.dtype, templates.shape) == (np.float32, (110, 32))
    pipeline.classify(trained.folder, tmp_path / "t.npy", tmp_path / "p.csv")
    truth = {row["file"]: {"colour": row["colour"]} for row in read_csv(home / "labels.csv")}
    pairs = zip(files, read_csv(tmp_path / "p.csv"), strict=True)
    assert {file for file, row in pairs if row != truth[file]} == WRONG


def test_a_template_ignores_its_batch_and_survives_a_reload(home, trained, tmp_path):
    examples = load(home)
    among_others = trained.model.templates(np.asarray(examples.inputs))[0]
    alone = pipeline.encode(trained.folder, home / "images/0.png", tmp_path / "t.npy")
    np.testing.assert_array_equal(alone.templates[0], among_others)


def test_an_encoder_trained_with_flips_gives_a_mirror_the_same_features(home, trained):
    config = CONFIG.replace(encoder=CONFIG.encoder.replace(augmentation=Augmentation(flip=True)))
    images = np.asarray(load(home).inputs[:2])
    batches = [images, images[:, :, ::-1]]
    features = encode_pixels(config, trained.model.weights["encoder"], batches)
    np.testing.assert_allclose(features[:2], features[2:], atol=1e-5)


def test_a_bad_image_is_named_and_nothing_is_written(home, trained, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(home / "images/0.png", tmp_path / "in/=1+1.png")
    (tmp_path / "in/empty.png").touch()
    with pytest.raises(JaxprivError, match=r"empty\.png"):
        pipeline.encode(trained.folder, tmp_path / "in", tmp_path / "t.npy")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert pipeline.encode(
        trained.folder, tmp_path / "in", tmp_path / "t.npy", skip_bad=True
    ).skipped
    assert [row["file"] for row in read_csv(tmp_path / "t.rows.csv")] == ["./=1+1.png"]


def test_an_encoder_starts_from_another_run(trained):
    config = _encoder.starting_from(preset("paper"), str(trained.folder))
    got = _encoder.first_variables(config.encoder, (8, 8, 3))
    jax.tree.map(np.testing.assert_array_equal, got, trained.model.weights["encoder"])
    assert config.encoder.architecture == "tiny"


@pytest.fixture(scope="module")
def certified(home, trained):
    encoder = CONFIG.encoder.replace(
        init=str(trained.folder), schedule=CONFIG.encoder.schedule.replace(epochs=0)
    )
    defence = preset().defence.replace(schedule=CONFIG.defence.schedule, rivals=False, max_leak=1)
    config = CONFIG.replace(encoder=encoder, defence=defence)
    return pipeline.train(load(home), config, home / "certified", devices=jax.devices()[:1])


def test_a_code_is_audited_on_test_rows_alone(certified):
    assert certified.audit.data["rows"] == 10


@pytest.mark.parametrize("run", ["trained", "certified"])
def test_an_export_and_a_file_give_the_models_templates(home, request, run, tmp_path):
    folder, model, _ = request.getfixturevalue(run)
    pipeline.export(folder, tmp_path)
    client = standalone.load(tmp_path / "client", model.key)
    examples = np.asarray(load(home).inputs)
    templates = model.templates(examples)
    for count in (1, 37):
        np.testing.assert_allclose(client(examples[:count]), templates[:count], atol=1e-4)
    alone = pipeline.encode(folder, home / "images/0.png", tmp_path / "t.npy")
    np.testing.assert_array_equal(alone.templates[0], templates[0])
    labels = standalone.load(tmp_path / "server")(templates)
    assert labels["colour"] == model.predict(templates)["colour"].tolist()
    with pytest.raises(ValueError, match="uint8"):
        client(examples / 255)
