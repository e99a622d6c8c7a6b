"""A finished run as a client and a server that need nothing of jaxpriv."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv._io import Output, check_out_folder
from jaxpriv._models.resnet import on_any_platform
from jaxpriv.pipeline._model import Model, load_model, pixel_features
from jaxpriv.release import standalone

FORMAT = 1
_PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: str | Path, out: str | Path) -> None:
    """Writes ``out/client`` (inputs to templates) and ``out/server`` (templates to labels).

    Neither holds the run's key or a training row, and the server none of the client's weights.
    """
    out = Path(out)
    for name in ("client", "server"):
        check_out_folder(out / name)
    model = load_model(run)
    model.require_passed()
    files = {
        out / name / file: content
        for name, part in (("client", _client(model)), ("server", _server(model)))
        for file, content in part.items()
    }
    Output("this very export", tuple(files), lambda path: path.read_bytes() == files[path]).write(
        *files.values()
    )


def _client(model: Model) -> dict[str, bytes]:
    mean, scale = (model.weights["scaler"][name] for name in ("mean", "scale"))

    def client(inputs: jax.Array, draws: Any = None) -> jax.Array:
        if model.preparation is not None:
            variables = jax.tree.map(jnp.asarray, model.weights["encoder"])  # One copy for all.
            encode = functools.partial(pixel_features, model.config, variables)
            inputs = on_any_platform(encode, inputs) - mean.astype(np.float32)
        return model.mechanism.templates(inputs / scale.astype(np.float32), draws)

    kind = (
        {"dtype": "uint8"} if model.preparation else {"dtype": "float32", "centre": mean.tolist()}
    )
    shape = model.mechanism.draw_shape
    draws = {"needs_key": shape is not None} | ({"draws": shape[0]} if shape else {})
    return _part(client, input={"shape": model.input_shape, **kind}, **draws)


def _server(model: Model) -> dict[str, bytes]:
    templates = {"shape": [model.template_size], "dtype": "float32"}
    targets = list(model.targets.items())
    return _part(model.mechanism.predict, input=templates, needs_key=False, targets=targets)


def _part(function: Callable, **facts: Any) -> dict[str, bytes]:
    (rows,) = jax.export.symbolic_shape("rows")
    arguments = [jax.ShapeDtypeStruct((rows, *facts["input"]["shape"]), facts["input"]["dtype"])]
    draws = (rows, facts["draws"]) if "draws" in facts else (rows,)
    arguments += [jax.ShapeDtypeStruct(draws, np.float32)] * facts["needs_key"]
    # Tracebacks would put this machine's paths into the file.
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    description = {"format": FORMAT, "jax": jax.__version__, **facts}
    return {
        "part.bin": bytes(exported.serialize()),
        "part.json": (json.dumps(description, indent=2) + "\n").encode(),
        "part.py": Path(standalone.__file__).read_bytes(),
    }
