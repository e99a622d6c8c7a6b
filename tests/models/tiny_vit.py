"""A tiny DINOv2 or ViT as `transformers` saves it, and its features by the papers' formulas."""

import json

import numpy as np
import safetensors.numpy
from scipy.special import erf, softmax

WIDTH, HEADS, PATCH, GRID = 8, 2, 4, 3
NAMES = {
    "dinov2": ("", "norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "vit": ("vit.", "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def save(folder, kind):
    prefix, norm1, norm2, fc1, fc2 = NAMES[kind]
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH)}
    layers["layernorm"] = (WIDTH,)
    shapes = {"embeddings.cls_token": (1, 1, WIDTH)}
    shapes["embeddings.position_embeddings"] = (1, 1 + GRID**2, WIDTH)
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}attention.{name}"] = (WIDTH, WIDTH)
        layers |= {block + norm1: (WIDTH,), block + norm2: (WIDTH,)}
        layers |= {block + fc1: (12, WIDTH), block + fc2: (WIDTH, 12)}
        shapes |= {f"{block}layer_scale{k}.lambda1": (WIDTH,) for k in (1, 2) if kind == "dinov2"}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    saved = {prefix + name: t for name, t in tensors.items()} | {"classifier.bias": np.ones(2)}
    safetensors.numpy.save_file(saved, folder / "model.safetensors")
    facts = {"model_type": kind, "num_attention_heads": HEADS, "layer_norm_eps": 0.01}
    (folder / "config.json").write_text(json.dumps(facts))
    normalisation = {"image_mean": MEAN, "image_std": DEVIATION}
    (folder / "preprocessor_config.json").write_text(json.dumps(normalisation))
    return tensors


def features(tensors, kind, image):
    _, norm1, norm2, fc1, fc2 = NAMES[kind]

    def dense(name, x):
        weight = tensors[f"{name}.weight"]
        return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.01)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    planes, edges = ((image / 255 - MEAN) / DEVIATION).transpose(2, 0, 1), range(0, 12, PATCH)
    patches = [planes[:, i : i + PATCH, j : j + PATCH].ravel() for i in edges for j in edges]
    x = dense("embeddings.patch_embeddings.projection", np.array(patches))
    x = np.vstack([tensors["embeddings.cls_token"][0], x])
    x += tensors["embeddings.position_embeddings"][0]
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        y, names = norm(block + norm1, x), ("query", "key", "value")
        parts = (np.hsplit(dense(f"{block}attention.attention.{n}", y), HEADS) for n in names)
        heads = [softmax(q @ k.T / 2, axis=1) @ v for q, k, v in zip(*parts, strict=True)]
        y = dense(f"{block}attention.output.dense", np.hstack(heads))
        x = x + tensors.get(f"{block}layer_scale1.lambda1", 1) * y
        y = dense(block + fc1, norm(block + norm2, x))
        y = dense(block + fc2, y * (1 + erf(y / np.sqrt(2))) / 2)
        x = x + tensors.get(f"{block}layer_scale2.lambda1", 1) * y
    x = norm("layernorm", x)
    return np.r_[x[0], x[1:].mean(0)]
