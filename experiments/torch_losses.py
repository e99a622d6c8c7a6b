"""The PyTorch peer of the benchmarks: each loss on whole n × n matrices, for `torch.compile`.

In bfloat16 its matrix products return bfloat16, as they do under autocast. That is less precise
than jaxpriv's float32 sums, and halves the peer's memory traffic.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from jaxpriv.bench._cases import Case
from jaxpriv.bench._dense import TEMPERATURE


def _similarities(z: Tensor) -> Tensor:
    unit = torch.nn.functional.normalize(z.float(), dim=1).to(z.dtype)
    return (unit @ unit.T).float() / TEMPERATURE


def _others(rows: Tensor) -> Tensor:
    index = torch.arange(len(rows), device=rows.device)
    return index[:, None] != index


def _logsumexp(values: Tensor, keep: Tensor) -> Tensor:
    return values.masked_fill(~keep, -torch.inf).logsumexp(1)


def _roles(labels: Tensor, private: Tensor | None) -> tuple[Tensor, Tensor]:
    same = labels[:, None] == labels
    negative = ~same if private is None else ~same & (private[:, None] == private)
    return same & _others(labels), negative


def nt_xent(view_a: Tensor, view_b: Tensor) -> Tensor:
    s = _similarities(torch.cat([view_a, view_b]))
    twins = torch.arange(len(s), device=s.device).roll(len(view_a))
    return torch.nn.functional.cross_entropy(s.masked_fill(~_others(s), -torch.inf), twins)


def supcon(z: Tensor, labels: Tensor) -> Tensor:
    s, (positive, _) = _similarities(z), _roles(labels, None)
    return (_logsumexp(s, _others(z)) - (s * positive).sum(1) / positive.sum(1)).mean()


def private_supcon(z: Tensor, labels: Tensor, private: Tensor) -> Tensor:
    s, (positive, negative) = _similarities(z), _roles(labels, private)
    return (_logsumexp(s, negative) - (s * positive).sum(1) / positive.sum(1)).mean()


def private_unicon(z: Tensor, labels: Tensor, private: Tensor | None = None) -> Tensor:
    s, (positive, negative) = _similarities(z), _roles(labels, private)
    return torch.nn.functional.softplus(_logsumexp(s, negative) + _logsumexp(-s, positive)).mean()


unicon = private_unicon


def _cosines(a: Tensor, b: Tensor) -> Tensor:
    a, b = (torch.nn.functional.normalize(each.float(), dim=1).to(each.dtype) for each in (a, b))
    return (a @ b.T).float()


def _diagonal_cross_entropy(logits: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(
        logits, torch.arange(len(logits), device=logits.device)
    )


def info_nce(queries: Tensor, keys: Tensor) -> Tensor:
    return _diagonal_cross_entropy(_cosines(queries, keys) / TEMPERATURE)


def clip(a: Tensor, b: Tensor) -> Tensor:
    logits = _cosines(a, b) / 0.07
    return (_diagonal_cross_entropy(logits) + _diagonal_cross_entropy(logits.T)) / 2


def siglip(a: Tensor, b: Tensor) -> Tensor:
    logits = _cosines(a, b) / TEMPERATURE - 10
    return torch.nn.functional.softplus(torch.where(_others(a), logits, -logits)).sum(1).mean()


def _squared_distances(rows: Tensor) -> tuple[Tensor, Tensor]:
    wide = rows.flatten(1).float()
    centred = (wide - wide.mean(0)).to(rows.dtype if rows.is_floating_point() else wide.dtype)
    norms = centred.float().square().sum(1)
    return norms[:, None] + norms - 2 * (centred @ centred.T).float(), norms.mean()


def _double_centred(matrix: Tensor) -> Tensor:
    means = matrix.mean(1)
    return matrix - means[:, None] - means + means.mean()


def squared_distance_correlation(x: Tensor, y: Tensor) -> Tensor:
    a = _double_centred(_squared_distances(x)[0].clamp_min(1e-12).sqrt() * _others(x))
    b = _double_centred(_squared_distances(y)[0].clamp_min(1e-12).sqrt() * _others(y))
    return (a * b).mean() / ((a * a).mean() * (b * b).mean()).sqrt()


def hsic(x: Tensor, y: Tensor) -> Tensor:
    (a, variance_a), (b, variance_b) = _squared_distances(x), _squared_distances(y)
    k, m = (a * (-0.5 / variance_a)).exp(), (b * (-0.5 / variance_b)).exp()
    return (_double_centred(k) * m).mean()


def value_and_grad(loss: Callable[..., Tensor], case: Case, device: str) -> Callable[[], tuple]:
    """A call that does the work of `case` with `loss`, on inputs that are already on `device`."""
    inputs = [
        torch.from_numpy(array).to(device)
        if array.dtype.kind in "iu"
        else torch.from_numpy(array.astype(np.float32)).to(device, getattr(torch, case.dtype))
        for array in case.inputs()
    ]
    moving = [inputs[k].requires_grad_() for k in case.differentiated]

    def call() -> tuple:
        value = loss(*inputs)
        return value.detach(), torch.autograd.grad(value, moving)

    return call


def compiled(case: Case, device: str) -> Callable[[], tuple]:
    """The dense loss, compiled for exactly these shapes."""
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = 999
    loss = torch.compile(globals()[case.loss], dynamic=False, fullgraph=True)
    return value_and_grad(loss, case, device)
