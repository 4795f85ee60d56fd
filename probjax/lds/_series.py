"""A model and its data, in the form that the recursions take."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.arguments import Static
from probjax._numerics.linalg import matvec
from probjax._numerics.methods import AUTO, Job
from probjax._numerics.roots import psd_root
from probjax.lds._model import LDS, Belief, over_steps
from probjax.lds._step import closed_loop


class Series(NamedTuple):
    """A filtering problem with its offsets folded in. The four matrices may have a time axis.

    Attributes:
        remainder, root: as in `Belief`. Derivatives go through `mean` and `cov` alone.
        readings: the observations less the emission offset, NaN where missing.
        drifts: what controls and offsets add to the next state, if anything.
        cuts: the steps after which a new, independent series starts from the prior, if any.
        method: whether to run in parallel in time.
    """

    mean: Float[Array, " n"]
    remainder: Float[Array, " n"]
    cov: Float[Array, "n n"]
    root: Float[Array, "n n"]
    transition: Float[Array, "*T n n"]
    transition_cov: Float[Array, "*T n n"]
    emission: Float[Array, "*T m n"]
    emission_cov: Float[Array, "*T m m"]
    readings: Float[Array, "T m"]
    drifts: Float[Array, "T n"] | None
    cuts: Bool[Array, " T"] | None = None
    method: Static = AUTO

    @property
    def job(self) -> Job:
        return Job(self.method, len(self.readings), max(self.emission.shape[-2:]))

    def closed_loops(self, gains: Float[Array, "T n m"]) -> Float[Array, "T n n"]:
        return self.uncut(closed_loop(self.transition, gains, self.emission))

    def uncut(self, matrices: Float[Array, "T n n"]) -> Float[Array, "T n n"]:
        """Each step's matrix, or zero where nothing is passed on."""
        return matrices if self.cuts is None else jnp.where(self.cuts[:, None, None], 0, matrices)


def as_series(
    model: LDS,
    observations: Array,
    controls: Array | None,
    start: Belief | None = None,
    method: str = "auto",
) -> Series:
    model, start = over_steps(model, len(observations)), start or prior(model)
    pushes = drifts(model, controls)
    return Series(
        start.mean,
        start.remainder,
        start.cov,
        start.root,
        model.transition,
        model.transition_cov,
        model.emission,
        model.emission_cov,
        observations if model.emission_offset is None else observations - model.emission_offset,
        None if pushes is None else jnp.broadcast_to(pushes, (len(observations), len(start.mean))),
        method=Static(method),
    )


def prior(model: LDS) -> Belief:
    root = psd_root(lax.stop_gradient(model.initial_cov))
    return Belief(model.initial_mean, model.initial_cov, root)


def drifts(model: LDS, controls: Array | None) -> Array | None:
    """What controls and offsets add to the next state, if anything."""
    if controls is None or model.control is None:
        return model.transition_offset
    pushes = matvec(model.control, controls)
    return pushes if model.transition_offset is None else pushes + model.transition_offset


def expected_readings(model: LDS, states: Float[Array, "T n"]) -> Float[Array, "T m"]:
    readings = matvec(model.emission, states)
    return readings if model.emission_offset is None else readings + model.emission_offset
