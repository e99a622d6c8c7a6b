"""Contrastive and dependence losses in linear memory, on one device or many.

Every loss also takes:

- `where`: a boolean `(n,)` mask. Masked rows do not exist: they may hold NaN, and get zero
  gradient.
- `axis_name`: the mapped axis that splits the batch. The result is that of the whole batch, on
  every device.
- `backend`: `"auto"`, `"xla"` or `"pallas"`. It changes cost, not meaning.
"""

from jaxpriv.losses.contrastive import nt_xent, private_supcon, private_unicon, supcon, unicon
from jaxpriv.losses.dependence import hsic, squared_distance_correlation, standardize
from jaxpriv.losses.towers import clip, info_nce, siglip

__all__ = [
    "clip",
    "hsic",
    "info_nce",
    "nt_xent",
    "private_supcon",
    "private_unicon",
    "siglip",
    "squared_distance_correlation",
    "standardize",
    "supcon",
    "unicon",
]
