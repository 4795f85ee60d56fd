"""Coordinates that wrap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from probjax.lds import LDS


class Angles(NamedTuple):
    """The indices of the angles in a state and in an observation."""

    state: tuple[int, ...]
    observation: tuple[int, ...]


def checked_angles(model: LDS, angles: Sequence[int], state_angles: Sequence[int]) -> Angles:
    for name, indices, size in (
        ("angles", angles, model.emission_cov.shape[-1]),
        ("state_angles", state_angles, len(model.initial_mean)),
    ):
        if not all(0 <= index < size for index in indices):
            raise ValueError(f"{name} must hold indices from 0 to {size - 1}, but is {indices}")
    return Angles(tuple(state_angles), tuple(angles))


def wrap(x: Float[Array, "... D"], indices: tuple[int, ...]) -> Float[Array, "... D"]:
    """`x` with these coordinates in [-pi, pi]. Unlike a remainder, this rounds no small angle."""
    if not indices:
        return x
    turns = jnp.where(np.isin(np.arange(x.shape[-1]), indices), jnp.round(x / math.tau), 0)
    return x - math.tau * turns
