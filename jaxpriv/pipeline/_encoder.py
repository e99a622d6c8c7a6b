"""A run's encoder: where its weights start, its training, and the features that it gives."""

import contextlib
import functools
import hashlib
import secrets
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpriv._distributed import hosts
from jaxpriv._io import in_bucket, locate, remove, replace_files
from jaxpriv._labelled import Labels
from jaxpriv._models import pretrained, pretrained_vit
from jaxpriv._models.apply import encoder_of, in_batches
from jaxpriv._progress import Progress, quiet
from jaxpriv._training.stages import encoder_stage
from jaxpriv._training.state import State
from jaxpriv.config import Architecture, Config, EncoderConfig, Schedule
from jaxpriv.data._decoding import cache_folder
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._model import digest_of, encode_pixels, load_model

VIT_SIZE = 112  # A quarter of the work of the usual 224 pixels.
# No epochs, unless the user asks for some. A ResNet's rates would wipe such weights out.
_VIT_SCHEDULE = Schedule(0, 64, "adamw", 2e-5, 0.05)


def read_encoder(source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The variables that a source holds, and the settings of `EncoderConfig` that they fix."""
    place = locate(source)
    if in_bucket(place) or (place.is_dir() and not (place / pretrained.WEIGHTS).exists()):
        if "encoder" not in (model := load_model(source)).weights:
            raise JaxprivError(
                f"{source} was trained on features, so it has no encoder to start from."
            )
        settings = model.config.encoder
        return model.weights["encoder"], {
            "architecture": settings.architecture,
            "vit": settings.vit,
        }
    tensors = pretrained.load_weights(source)
    if pretrained_vit.is_vit(tensors):
        vit = pretrained_vit.vit_settings(tensors, pretrained.load_facts(source), source)
        return pretrained_vit.vit_variables(tensors), {"architecture": "vit", "vit": vit}
    variables = pretrained.resnet_variables(tensors)
    if "conv1" not in (blocks := variables.get("params", {})):
        raise JaxprivError(
            f"{source} holds no ResNet, ViT or DINOv2 that jaxpriv knows. "
            f"{pretrained.describe(tensors, pretrained.load_facts(source))}"
        )
    architecture: Architecture = "resnet34" if "layer1_2" in blocks else "resnet18"
    if "conv3" in blocks.get("layer4_0", {}):
        architecture = "resnet50"
    if "layer4_0" not in blocks:
        architecture = "tiny" if blocks["conv1"]["kernel"].shape[-1] == 32 else "small"
    return variables, {"architecture": architecture}


def starting_from(config: Config, source: str) -> Config:
    """The settings for a source's weights. A transformer stays frozen, and sees no mirror."""
    encoder = config.encoder.replace(init=source, **read_encoder(source)[1])
    if encoder.architecture == "vit":
        encoder = encoder.replace(
            schedule=_VIT_SCHEDULE,
            augmentation=encoder.augmentation.replace(flip=bool(encoder.augmentation.flip)),
            image_size=None,
        )
    return config.replace(encoder=encoder)


def image_size(encoder: EncoderConfig, asked: int | None, usual: int | None) -> int | None:
    """The side to load images at. ``usual`` is the preset's."""
    if encoder.architecture != "vit":
        return usual if asked is None else asked
    patch = encoder.vit.patch
    nearest = max(1, round((asked or usual or VIT_SIZE) / patch)) * patch
    if asked not in (None, nearest):
        raise JaxprivError(
            f"This transformer cuts images into patches of {patch} pixels, so their side cannot be "
            f"{asked}. Load them with `size={nearest}`, or another multiple of {patch}."
        )
    return nearest


def first_variables(settings: EncoderConfig, shape: tuple[int, ...]) -> dict[str, Any]:
    """Those of ``settings.init``, for images of this shape."""
    assert settings.init is not None
    variables = read_encoder(settings.init)[0]
    params, vit = variables["params"], settings.vit
    if "positions" in params:
        side, antialias = shape[0] // vit.patch, vit.registers > 0
        params["positions"] = pretrained_vit.resized_positions(params["positions"], side, antialias)
    pixels = jax.ShapeDtypeStruct((1, *shape), np.uint8)
    wanted = jax.eval_shape(encoder_of(settings).init, jax.random.key(0), pixels)
    mismatch = f"The weights in {settings.init} do not fit the encoder"
    pretrained.check_variables(variables, wanted, mismatch)
    return variables


def train_encoder(
    config: Config, images: np.ndarray, labels: Labels, fit: Callable[..., State]
) -> dict[str, Any]:
    first = functools.partial(first_variables, config.encoder, images.shape[1:])
    if config.encoder.is_frozen:
        return first()

    def start_from(state: State) -> State:
        variables = first()
        params = state.params | {"encoder": variables["params"]}
        return state._replace(params=params, batch_stats=variables.get("batch_stats", {}))

    stage = encoder_stage(config, images, labels)
    state = fit(stage, start_from=None if config.encoder.init is None else start_from)
    statistics = {"batch_stats": state.batch_stats} if state.batch_stats else {}
    return {"params": state.params["encoder"]} | statistics


_CACHED_ENCODERS = 4
_ROWS_PER_FILE = 2048


def all_features(
    config: Config,
    variables: Any,
    images: np.ndarray,
    devices: hosts.Devices,
    progress: Progress | None,
) -> np.ndarray:
    """The features of all images. Each device encodes its share of those that are not cached."""
    settings = config.encoder
    kind = settings.architecture, settings.vit, settings.augmentation.flip
    program = repr((kind, jax.__version__, devices[0].device_kind)).encode()
    cache = _FeatureCache(cache_folder() / "features" / digest_of(variables, program))
    report = progress or quiet

    def of_share(rows: np.ndarray) -> np.ndarray:
        names = [hashlib.sha256(images[row].tobytes()).hexdigest()[:32] for row in rows]
        known = cache.read(set(names))
        missing = {name: row for name, row in zip(names, rows, strict=True) if name not in known}

        def batches(some: np.ndarray) -> Iterator[np.ndarray]:
            for number, batch in enumerate(parts := list(in_batches(some))):
                done = len(known) + number * len(parts[0])
                report("Encoding", done, len(rows))
                yield images[[missing[name] for name in batch]]

        for some in in_batches(np.array(list(missing)), _ROWS_PER_FILE):
            features = encode_pixels(config, variables, batches(some), hosts.own(devices))
            cache.add(some, features)
            known.update(zip(some, features, strict=True))
        report("Encoding", len(rows), len(rows))
        return np.stack([known[name] for name in names])

    return hosts.map_rows(of_share, len(images), devices)


class _FeatureCache:
    """One encoder's features, by the digest of each image. What cannot be used is made again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.touch()
            ours = folder.parent.glob("[0-9a-f]" * len(folder.name))
            by_use = sorted(ours, key=lambda each: each.stat().st_mtime_ns)
            for old in by_use[:-_CACHED_ENCODERS]:
                remove(old)

    def read(self, names: set[str]) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for path in self.folder.glob("*.npz"):
            with (
                contextlib.suppress(OSError, EOFError, ValueError, zipfile.BadZipFile),
                np.load(path) as file,
            ):
                if not names.isdisjoint(file["names"]):
                    pairs = zip(file["names"], file["features"], strict=True)
                    found.update(pair for pair in pairs if pair[0] in names)
        return found

    def add(self, names: np.ndarray, features: np.ndarray) -> None:
        path = self.folder / f"{secrets.token_hex(8)}.npz"
        with contextlib.suppress(OSError):
            write = functools.partial(np.savez, names=names, features=features)
            replace_files({path: write}, secret=True)
