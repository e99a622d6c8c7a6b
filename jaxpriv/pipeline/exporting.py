"""A finished run as a client and a server that need nothing of jaxpriv."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline.model import Model, load_model, pixel_features
from jaxpriv.release import standalone
from jaxpriv.runs.folder import check_out_folder
from jaxpriv.runs.places import write_whole

FORMAT = 1
_PLATFORMS = ("cpu", "cuda", "tpu")


def export(run: str | Path, out: str | Path) -> None:
    """Writes ``out/client`` (inputs to templates) and ``out/server`` (templates to labels).

    Neither holds the run's key or a training row, and the server none of the client's weights.
    """
    out = Path(out)
    check_out_folder(out)
    model = load_model(run)
    model.require_passed()
    has_images, has_code = model.preparation is not None, model.coder is not None
    parts = {
        "client": _part(
            _client(model), model.input_shape, np.uint8 if has_images else np.float32, has_code
        ),
        "server": _part(
            model.best_classes,
            (model.template_size,),
            np.float32,
            False,
            targets=list(model.targets.items()),
        ),
    }
    for name, files in parts.items():
        check_out_folder(out / name)
        for file, content in files.items():
            if (
                (path := out / name / file).exists()
                and file == "part.bin"
                and path.read_bytes() != content
            ):
                raise JaxprivError(f"{path.parent} holds another export. Choose another --out.")
    for name, files in parts.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            write_whole(out / name / file, content)


def _client(model: Model) -> Callable:
    mean, scale = (model.weights["scaler"][name] for name in ("mean", "scale"))
    # The mean in two parts, since float32 alone would lose a small spread around a large one.
    coarse = mean.astype(np.float32)
    fine, scale = (mean - coarse).astype(np.float32), scale.astype(np.float32)

    def client(inputs: jax.Array, draws: Any = None) -> jax.Array:
        if model.preparation is not None:
            inputs = pixel_features(model.config, model.weights["encoder"], inputs)
        return model.release((jax.lax.optimization_barrier(inputs - coarse) - fine) / scale, draws)

    return client


def _part(
    function: Callable, shape: tuple[int, ...], dtype: Any, needs_key: bool, **facts: Any
) -> dict[str, bytes]:
    (rows,) = jax.export.symbolic_shape("rows")
    arguments = [jax.ShapeDtypeStruct((rows, *shape), dtype)]
    arguments += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * needs_key
    # Tracebacks would put this machine's paths into the file.
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    part = {
        "format": FORMAT,
        "jax": jax.__version__,
        "input": {"shape": shape, "dtype": np.dtype(dtype).name},
        "needs_key": needs_key,
    }
    return {
        "part.bin": bytes(exported.serialize()),
        "part.json": (json.dumps(part | facts, indent=2) + "\n").encode(),
        "part.py": Path(standalone.__file__).read_bytes(),
    }
