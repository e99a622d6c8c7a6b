"""From photos through a transformer to clients that need no JAX."""

import csv
import functools
import hashlib
import hmac
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from jaxpriv import pipeline
from jaxpriv._models.resnet import ResNet, with_convolutions
from jaxpriv._models.to_onnx import to_onnx
from jaxpriv.data._pixels import Preparation, prepare_images
from jaxpriv.pipeline import _encoder
from jaxpriv.release import standalone
from tests.models import tiny_vit

pytestmark = pytest.mark.slow
WITHOUT_JAX = (
    "import runpy, sys; sys.modules.update(jax=None, jaxpriv=None, simplejpeg=None, scipy=None); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, random = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    tiny_vit.save(home / "weights", "dinov2")
    (home / "photos").mkdir()
    lines = ["file,colour,coin,other"]
    for i in range(400):
        pixels = random.integers(100, size=(6, 5, 3), dtype=np.uint8)
        pixels[..., i % 2] += 150
        Image.fromarray(pixels).resize((70, 90)).save(home / f"photos/{i}.jpg")
        lines.append(f"{i}.jpg,{['red', 'green'][i % 2]},{i // 2 % 2},{i // 4 % 2}")
    (home / "labels.csv").write_text("\n".join(lines))
    return home


def train(home, out, private="coin", **options):
    roles = {"targets": ["colour"], "private": [private], "one_row_per_person": True}
    examples = pipeline.load_images(home / "photos", labels=home / "labels.csv", size=16, **roles)
    options |= {"init": home / "weights", "devices": jax.devices()[:2]}
    return pipeline.train(examples, out=home / out, **options)


@pytest.fixture(scope="module")
def erased(home):
    trained = train(home, "erased", defence="erase", template_size=6, max_leak=1)
    pipeline.export(trained.folder, home / "parts", format="onnx")
    return trained


def test_another_secret_encodes_nothing(home, erased, monkeypatch):
    monkeypatch.setattr(_encoder, "encode_pixels", None)
    other = train(home, "other", "other", defence="none")
    jax.tree.map(
        np.testing.assert_array_equal, *(t.model.weights["encoder"] for t in (other, erased))
    )
    assert other.audit.target["colour"].accuracy > 0.9


def test_epochs_fine_tune_it_and_another_run_starts_from_that(home, erased):
    tuned = train(home, "tuned", defence="none", epochs=1)
    before, after = (t.model.weights["encoder"]["params"]["block0"] for t in (erased, tuned))
    assert 0 < np.abs(before["fc1"]["kernel"] - after["fc1"]["kernel"]).max() < 0.01
    config = _encoder.starting_from(tuned.model.config, str(tuned.folder))
    assert _encoder.first_variables(config.encoder, (8, 8, 3))["params"]["positions"].shape == (
        4,
        8,
    )


def test_the_scripts_give_the_commands_results_without_jax(home, erased, tmp_path):
    def part(name, *arguments):
        script = home / "parts" / name / "part.py"
        return subprocess.run([sys.executable, "-c", WITHOUT_JAX, script, *arguments], cwd=tmp_path)

    of_folder = home / "photos", "t.npy", erased.folder / "secret.key"
    assert (
        part("client", *of_folder).returncode == part("server", "t.npy", "l.json").returncode == 0
    )
    with (tmp_path / "t.rows.csv").open(newline="") as file:
        names = [Path(row["file"]).name for row in csv.DictReader(file)]
    wanted = pipeline.encode(erased.folder, home / "photos", tmp_path / "e.npy", keep_order=True)
    templates = wanted.templates[[wanted.files.index(name) for name in names]]
    assert names != wanted.files
    np.testing.assert_allclose(np.load(tmp_path / "t.npy"), templates, atol=1e-3)
    labels = json.loads((tmp_path / "l.json").read_text())
    assert labels["colour"] == erased.model.predict(templates)["colour"].tolist()
    assert part("client", *of_folder).returncode == 1  # The only record of the order would go.


def test_a_client_prepares_the_bytes_that_encode_does(home, erased, tmp_path):
    read, random = standalone.photo_reader(home / "parts/client"), np.random.default_rng(0)
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = [("RGB", "JPEG", {}), ("RGB", "JPEG", {"exif": turned}), ("L", "JPEG", {})]
    kinds += [("CMYK", "JPEG", {}), ("RGBA", "PNG", {}), ("RGB", "JPEG", {"progressive": True})]
    for mode, kind, options in 10 * kinds:
        image = Image.fromarray(random.integers(256, size=(30, 30, 4), dtype=np.uint8)).convert(
            mode
        )
        image.resize(random.integers(40, 700, 2).tolist()).save(tmp_path / "photo", kind, **options)
        (wanted,) = prepare_images([tmp_path / "photo"], Preparation(16))
        np.testing.assert_array_equal(read(tmp_path / "photo"), wanted)


def test_the_test_vectors_follow_the_documented_draw(home, erased):
    client = home / "parts/client"
    vectors = json.loads((client / "vectors.json").read_text())
    session = onnxruntime.InferenceSession(client / "part.onnx")
    assert bytes.fromhex(vectors["key"]) != erased.model.key and len(vectors["cases"]) == 4
    for case in vectors["cases"]:
        pixels = standalone.photo_reader(client)(client / case["file"])
        assert hashlib.sha256(pixels.tobytes()).hexdigest() == case["sha256"]
        digest = hmac.digest(bytes.fromhex(vectors["key"]), pixels.tobytes(), "sha256")
        stream = io.BytesIO(hashlib.shake_256(digest).digest(21))
        assert case["draws"] == [int.from_bytes(stream.read(3)) / 2**24 for _ in range(7)]
        feeds = {"inputs": pixels[None], "draws": np.float32([case["draws"]])}
        np.testing.assert_allclose(session.run(None, feeds)[0][0], case["template"], atol=1e-3)


@pytest.mark.parametrize("name", ["certified", "both", "attribute", "none", "images"])
def test_every_stored_mechanism_exports(name, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / f"stored/format_1/{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = next(tmp_path.rglob("run.json")).parent
    model, random = pipeline.load_model(run), np.random.default_rng(0)
    pipeline.export(run, tmp_path / "onnx", "onnx")
    shape = (37, *model.input_shape)
    inputs = (
        random.integers(256, size=shape, dtype="u1")
        if model.preparation
        else random.random(shape, "f4")
    )
    for part in ("client", "server"):
        onnx.checker.check_model(tmp_path / "onnx" / part / "part.onnx", full_check=True)
    templates, client = (
        model.templates(inputs),
        standalone.load(tmp_path / "onnx/client", model.key),
    )
    for rows in (1, 37):
        np.testing.assert_allclose(client(inputs[:rows]), templates[:rows], atol=1e-4)
    labels = standalone.load(tmp_path / "onnx/server")(templates)
    assert labels == {name: each.tolist() for name, each in model.predict(templates).items()}


@pytest.mark.parametrize(
    ("architecture", "shape"), [("resnet18", (33, 33, 1)), ("resnet50", (32, 32, 3))]
)
def test_resnets_in_onnx(architecture, shape):
    pixels = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    variables = jax.jit(ResNet(architecture).init)(jax.random.key(0), pixels)

    def encode(pixels):
        return ResNet(architecture).apply(variables, pixels[:, :, ::-1])

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows") + shape, np.uint8)
    graph = to_onnx(functools.partial(with_convolutions, encode, False), {"x": rows}, "y")
    (got,) = onnxruntime.InferenceSession(graph).run(None, {"x": pixels})
    wanted = jax.jit(encode)(pixels)
    np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.fixture
def browser(home, erased, tmp_path):
    """The page in headless Chromium, and the requests that the server has had."""
    programs = shutil.which("chromium"), shutil.which("chromedriver")
    if not (all(programs) and (modules := os.environ.get("JAXPRIV_NODE_MODULES"))):
        pytest.skip("needs Chromium, its driver and the page's packages, as .ci/run installs them")
    from selenium import webdriver

    site, requests = shutil.copytree(home / "parts/client", tmp_path / "site"), []
    (site / "node_modules").symlink_to(modules)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.requestline)

    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    flags = "headless disable-gpu disable-background-networking disable-component-update".split()  # noqa: SIM905
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "no-proxy-server"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    handler = functools.partial(Handler, directory=site)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        driver.get(f"http://127.0.0.1:{server.server_port}/")
        yield driver, requests
        server.shutdown()


def test_the_page_makes_templates_and_sends_nothing(home, erased, browser):
    from selenium.webdriver.support.wait import WebDriverWait

    driver, requests = browser

    def status(after):
        def changed(_):
            text = driver.find_element("id", "status").text
            return not text.startswith((after, "Working")) and text

        return WebDriverWait(driver, 60).until(changed)

    assert status("Loading") == "Ready."
    driver.find_element("id", "check").click()
    assert status("Ready") == "4 of 4 test vectors match."
    requests.clear()
    driver.find_element("id", "photo").send_keys(str(home / "photos/0.jpg"))
    assert status("4 of 4") == "Done." and not requests
    key = bytes(json.loads(driver.execute_script("return localStorage.jaxprivKey")))
    pixels = standalone.photo_reader(home / "parts/client")(home / "photos/0.jpg")
    wanted = standalone.load(home / "parts/client", key)([pixels])[0]
    np.testing.assert_allclose(
        json.loads(driver.find_element("id", "template").text), wanted, atol=1e-3
    )
    driver.find_element("id", "photo").send_keys(str(home / "labels.csv"))
    assert status("Done").startswith("Failed") and not driver.find_element("id", "template").text
