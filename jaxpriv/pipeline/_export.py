"""A finished run as a client and a server that need nothing of jaxpriv."""

import dataclasses
import functools
import hashlib
import importlib.resources
import importlib.util
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from jaxpriv._io import Output, check_out_folder
from jaxpriv._models.resnet import on_any_platform, with_convolutions
from jaxpriv.data import photos
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._model import Model, load_model, pixel_features
from jaxpriv.release import standalone

FORMAT = 1
ExportFormat = Literal["jax", "onnx"]
_PLATFORMS = ("cpu", "cuda", "tpu")
_TEST_KEY = bytes(range(standalone.KEY_BYTES))
_TEST_VECTORS = 4


def export(run: str | Path, out: str | Path, format: ExportFormat = "jax") -> None:
    """Writes ``out/client`` (inputs to templates) and ``out/server`` (templates to labels).

    Neither holds the run's key or a training row, and the server none of the client's weights.

    Args:
        format: ``"jax"`` runs with JAX, and ``"onnx"`` with ONNX Runtime, also in a browser.
    """
    if format not in get_args(ExportFormat):
        raise JaxprivError(f"`format` must be 'jax' or 'onnx'; got {format!r}.")
    if format == "onnx" and importlib.util.find_spec("onnx") is None:
        raise JaxprivError("An ONNX export needs onnx. Install it, or jaxpriv's onnx extra.")
    out = Path(out)
    for name in ("client", "server"):
        check_out_folder(out / name)
    model = load_model(run)
    model.require_passed()
    files = {
        out / name / file: content
        for name, part in (("client", _client(model, format)), ("server", _server(model, format)))
        for file, content in part.items()
    }
    Output("this very export", tuple(files), lambda path: path.read_bytes() == files[path]).write(
        *files.values()
    )


def _client(model: Model, format: ExportFormat) -> dict[str, bytes]:
    mean, scale = (model.weights["scaler"][name] for name in ("mean", "scale"))
    is_onnx, shape = format == "onnx", model.mechanism.draw_shape
    # float32 would lose a small spread around a large mean, so the script takes it off. An ONNX
    # client has to do without the script, and takes it off in two parts.
    has_centre = not (is_onnx or model.preparation)

    def client(inputs: jax.Array, draws: Any = None) -> jax.Array:
        if model.preparation is not None:
            variables = jax.tree.map(jnp.asarray, model.weights["encoder"])  # One copy for all.
            encode = functools.partial(pixel_features, model.config, variables)
            inputs = (
                with_convolutions(encode, False, inputs)
                if is_onnx
                else on_any_platform(encode, inputs)
            )
        if not has_centre:
            rounded = mean.astype(np.float32)
            inputs = inputs - rounded - (mean - rounded).astype(np.float32)
        if is_onnx and shape == ():
            draws = draws[:, 0]
        return model.mechanism.templates(inputs / scale.astype(np.float32), draws)

    described = {"shape": model.input_shape, "dtype": "uint8" if model.preparation else "float32"}
    facts: dict[str, Any] = {"input": described | ({"centre": mean.tolist()} if has_centre else {})}
    facts["needs_key"] = shape is not None
    if shape or (is_onnx and shape is not None):
        facts["draws"] = shape[0] if shape else 1
    files = _part(client, format, ("inputs", "templates"), facts) | _test_vectors(model)
    if model.preparation is not None:
        files["photos.py"] = Path(photos.__file__).read_bytes()
        if is_onnx:
            page = importlib.resources.files("jaxpriv.release") / "page"
            files |= {file.name: file.read_bytes() for file in page.iterdir()}
    return files


def _server(model: Model, format: ExportFormat) -> dict[str, bytes]:
    templates = {"shape": [model.template_size], "dtype": "float32"}
    facts = {"input": templates, "needs_key": False, "targets": list(model.targets.items())}
    return _part(model.mechanism.predict, format, ("templates", "classes"), facts)


def _part(
    function: Callable, format: ExportFormat, names: tuple[str, str], facts: dict[str, Any]
) -> dict[str, bytes]:
    (rows,), described = jax.export.symbolic_shape("rows"), facts["input"]
    inputs = {names[0]: jax.ShapeDtypeStruct((rows, *described["shape"]), described["dtype"])}
    if facts["needs_key"]:
        draws = (rows, facts["draws"]) if "draws" in facts else (rows,)
        inputs["draws"] = jax.ShapeDtypeStruct(draws, np.float32)
    if format == "onnx":
        from jaxpriv._models.to_onnx import to_onnx

        program = {"part.onnx": to_onnx(function, inputs, names[1])}
    else:
        program, facts = (
            {"part.bin": _serialised(function, inputs)},
            {"jax": jax.__version__} | facts,
        )
    script = Path(standalone.__file__).read_bytes()
    return program | {"part.json": _as_json({"format": FORMAT} | facts), "part.py": script}


def _serialised(function: Callable, inputs: dict[str, Any]) -> bytes:
    # Tracebacks would put this machine's paths into the file.
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*inputs.values())
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    return bytes(exported.serialize())


def _test_vectors(model: Model) -> dict[str, bytes]:
    """Made-up inputs, with their draws and templates under a public key, to check a port by."""
    random, files = np.random.default_rng(0), {}
    if model.preparation is None:
        scaler = model.weights["scaler"]
        noise = random.standard_normal((_TEST_VECTORS, *model.input_shape))
        inputs = (scaler["mean"] + scaler["scale"] * noise).astype(np.float32)
        cases = [{"input": row.tolist()} for row in inputs]
    else:
        size, _, channels = model.input_shape
        cases, prepared = [], []
        for number in range(_TEST_VECTORS):
            image = Image.fromarray(random.integers(256, size=(5, 7, 3), dtype=np.uint8))
            height = size * (1 + number) // 2 + 1
            image = image.resize((height + 5 * number, height), Image.Resampling.BICUBIC)
            image.save(file := io.BytesIO(), "PNG")
            files[name := f"vectors/{number}.png"] = file.getvalue()
            prepared.append(photos.prepare(image, b"", size, channels))
            cases.append(
                {"file": name, "sha256": hashlib.sha256(prepared[-1].tobytes()).hexdigest()}
            )
        inputs = np.stack(prepared)
    model = dataclasses.replace(model, key=_TEST_KEY)
    for case, draws, template in zip(
        cases, model._draws(inputs), model.templates(inputs), strict=True
    ):
        case |= {"draws": draws.ravel().tolist()} if model.mechanism.draw_shape is not None else {}
        case["template"] = template.tolist()
    return files | {"vectors.json": _as_json({"key": _TEST_KEY.hex(), "cases": cases})}


def _as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
