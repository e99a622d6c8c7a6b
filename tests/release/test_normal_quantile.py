"""The erased templates' noise is Gaussian for every draw that a key can give."""

import jax
import numpy as np
from scipy import special

from jaxpriv.release.eraser import normal_quantile


def test_all_draws_have_their_gaussian_quantile():
    draws = np.arange(2**24, dtype=np.float32) / 2**24
    wanted = special.ndtri(draws.astype(float).clip(2.0**-24))
    assert np.abs(jax.jit(normal_quantile)(draws) - wanted).max() < 1e-5
