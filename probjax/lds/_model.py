"""The model, beliefs about its state, and the checks on both and on series."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of
from probjax._core.arrays import as_data, as_floats
from probjax._core.pytree import Model, Pytree
from probjax._core.sequences import BATCH, as_batch, paddable, without_padding
from probjax._numerics.gaussian import checked_cov
from probjax._numerics.methods import METHOD


class LDS(Model):
    """A state of n numbers that moves linearly, seen through m linear sensors.

    s[0]   ~ N(initial_mean, initial_cov)
    y[t]   ~ N(emission s[t] + emission_offset, emission_cov)
    s[t+1] ~ N(transition s[t] + control u[t] + transition_offset, transition_cov)

    Any field but the first two may have a leading time axis, and any covariance may be
    singular. Where n or m is 1, scalars will do.

    >>> LDS(0, 100, 1, 0.5, 1, 4).emission_cov.item()
    4.0
    """

    initial_mean: Float[Array, " n"]
    initial_cov: Float[Array, "n n"]
    transition: Float[Array, "*T n n"]
    transition_cov: Float[Array, "*T n n"]
    emission: Float[Array, "*T m n"]
    emission_cov: Float[Array, "*T m m"]
    control: Float[Array, "*T n k"] | None = None
    transition_offset: Float[Array, "*T n"] | None = None
    emission_offset: Float[Array, "*T m"] | None = None


class Belief(Model):
    """A Gaussian over the state.

    `root`, a square root of `cov`, and `remainder`, what rounding has dropped from `mean`, hold
    extra digits for `predict` and `update`. They are used only while they match, so you can
    leave them alone.
    """

    mean: Float[Array, " n"]
    cov: Float[Array, "n n"]
    root: Any = None
    remainder: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # Every belief has the same structure, so any can start a `lax.scan`.
        for name, like in (("root", self.cov), ("remainder", self.mean)):
            if getattr(self, name) is None and isinstance(like, Array):
                object.__setattr__(self, name, jnp.zeros_like(like))


class Filtered(Pytree):
    """The belief in each state given the observations up to it.

    `last` is the final belief, from which `predict` and `update` can go on.
    """

    means: Float[Array, "T n"]
    covs: Float[Array, "T n n"]
    log_likelihood: Float[Array, ""]
    last: Belief


class Smoothed(Pytree):
    """The belief in each state given all the observations."""

    means: Float[Array, "T n"]
    covs: Float[Array, "T n n"]
    log_likelihood: Float[Array, ""]


class Forecast(Pytree):
    """The beliefs in future states, and in their observations."""

    means: Float[Array, "T n"]
    covs: Float[Array, "T n n"]
    observation_means: Float[Array, "T m"]
    observation_covs: Float[Array, "T m m"]


# The axes of the fields that may vary with time. Those of the transition need no last entry.
_TRANSITION_AXES = {
    "transition": "nn",
    "transition_cov": "nn",
    "control": "nk",
    "transition_offset": "n",
}
_AXES = _TRANSITION_AXES | {"emission": "mn", "emission_cov": "mm", "emission_offset": "m"}


def varying_fields(model: LDS) -> dict[str, Array]:
    """The fields that have a time axis."""
    fields = {name: getattr(model, name) for name in _AXES}
    return {k: v for k, v in fields.items() if v is not None and v.ndim > len(_AXES[k])}


def over_steps(model: LDS, num_steps: int, *, last_move: bool = False, name: str = "model") -> LDS:
    """`model`, with exactly `num_steps` entries on every time axis. The entry for the last move
    may be left out, unless that move is made."""
    spare = () if last_move else _TRANSITION_AXES
    return model.replace(
        **{
            key: checks.over_steps(f"{name}.{key}", array, num_steps, 0 if key in spare else None)
            for key, array in varying_fields(model).items()
        }
    )


def _check_model(name: str, model: LDS, _: Arguments) -> LDS:
    mean = jnp.atleast_1d(model.initial_mean)
    if mean.ndim != 1 or mean.size == 0:
        raise checks.shape_error(f"{name}.initial_mean", mean, "[n]")
    sizes = {"n": len(mean), "m": 1, "k": 1}
    if not callable(model.emission) and model.emission.ndim >= 2:
        sizes["m"] = max(model.emission.shape[-2], 1)
    if model.control is not None and model.control.ndim >= 2:
        sizes["k"] = model.control.shape[-1]

    fields = {"initial_mean": mean}
    for field, axes in {"initial_cov": "nn", **_AXES}.items():
        array, shape = getattr(model, field), tuple(sizes[axis] for axis in axes)
        if array is None:
            continue
        if callable(array):
            raise ValueError(f"{name}.{field} is a function: use probjax.nonlinear for this model")
        if field in _AXES and jnp.ndim(array) == len(axes) + 1:
            axes, shape = "T" + axes, (len(array), *shape)
        elif len(axes) == 2 and 1 in shape and jnp.shape(array) == (max(shape),):
            array = array.reshape(shape)  # One sensor's row, or one control's column.
        fields[field] = checks.with_shape(f"{name}.{field}", array, ", ".join(axes), shape)
    for field, array in fields.items():
        if field.endswith("cov"):
            fields[field] = checked_cov(f"{name}.{field}", array, singular=True)
        else:
            checks.require_finite(f"{name}.{field}", array)
    return LDS(**fields)


def _check_constant_model(name: str, model: LDS, arguments: Arguments) -> LDS:
    model = _check_model(name, model, arguments)
    for field, array in varying_fields(model).items():
        wanted = f"{array.shape[1:]} for one step: pass model.replace({field}=model.{field}[t])"
        raise checks.shape_error(f"{name}.{field}", array, wanted)
    return model


def _check_observations(name: str, observations: Array, arguments: Arguments) -> Array:
    rows = checks.as_rows(name, observations, "T, m", arguments["model"].emission.shape[-2])
    if len(rows) == 0:
        raise checks.shape_error(name, observations, "[T, m] with T at least 1")
    return rows


def _check_observation(name: str, observation: Array, arguments: Arguments) -> Array:
    checks.require_no_infinity(name, observation)
    return checks.with_shape(name, observation, "m", arguments["model"].emission.shape[:1])


def _control_size(name: str, model: LDS) -> int:
    if model.control is None:
        raise ValueError(f"{name} was given, but model.control is None")
    return model.control.shape[-1]


def _check_controls(name: str, controls: Array, arguments: Arguments) -> Array:
    rows = checks.as_rows(name, controls, "T, k", _control_size(name, arguments["model"]))
    checks.require_finite(name, controls)
    num_steps = arguments.get("num_steps") or len(arguments["observations"])
    return checks.over_steps(name, rows, num_steps, None if "belief" in arguments else 0)


def _check_sequences(name: str, observations: Array, arguments: Arguments) -> Array:
    batch = as_batch(name, observations, arguments["lengths"], step_rank=1)
    batch = batch[..., None] if batch.ndim == 2 else batch
    m = arguments["model"].emission.shape[-2] if "model" in arguments else batch.shape[-1]
    if batch.shape[2:] != (m,):
        raise checks.shape_error(name, observations, f"[T, m] or [B, T, m] with m = {m}")
    checks.require_no_infinity(name, batch.reshape(observations.shape))
    if "model" not in arguments:
        checks.require_every_column(name, batch.reshape(-1, m))
    return batch


def _check_batch_controls(name: str, controls: Array, arguments: Arguments) -> Array:
    (number, length, _), lengths = arguments["observations"].shape, arguments["lengths"]
    batch = controls if controls.ndim == 3 or lengths is not None else controls[None]
    batch = batch[..., None] if batch.ndim == 2 else batch
    model = arguments.get("model")
    size = batch.shape[-1] if model is None else _control_size(name, model)
    if batch.shape not in ((number, length, size), (number, length - 1, size)):
        wanted = f"[B, T, k] = {(number, length, size)}, or [T, k] for one sequence"
        raise checks.shape_error(name, controls, wanted)
    if lengths is not None:
        batch = without_padding(batch, lengths - 1, 0)
    checks.require_finite(name, batch.reshape(controls.shape))
    return jnp.pad(batch, ((0, 0), (0, length - batch.shape[1]), (0, 0)))


def _check_control(name: str, control: Array, arguments: Arguments) -> Array:
    size = _control_size(name, arguments["model"])
    checks.require_finite(name, control)
    return checks.with_shape(name, control, "k", (size,))


def _convert_belief(name: str, belief: Any) -> Belief:
    if isinstance(belief, tuple) and len(belief) == 2:
        return Belief(*belief)
    return belief.last if isinstance(belief, Filtered) else instance_of(Belief)(name, belief)


def _check_belief(name: str, belief: Belief, arguments: Arguments) -> Belief:
    (size,) = arguments["model"].initial_mean.shape
    mean = checks.with_shape(f"{name}.mean", belief.mean, "n", (size,))
    cov = checks.with_shape(f"{name}.cov", belief.cov, "n, n", (size, size))
    checks.require_finite(f"{name}.mean", mean)
    root = belief.root if jnp.shape(belief.root) == cov.shape else None
    remainder = belief.remainder if jnp.shape(belief.remainder) == mean.shape else None
    return Belief(mean, checked_cov(f"{name}.cov", cov, singular=True), root, remainder)


MODEL = Argument(instance_of(LDS), _check_model)
CONSTANT_MODEL = Argument(instance_of(LDS), _check_constant_model)
OBSERVATIONS = Argument(functools.partial(as_data, ordered=True), _check_observations)
OBSERVATION = Argument(as_floats, _check_observation)
CONTROLS = Argument(as_floats, _check_controls)
CONTROL = Argument(as_floats, _check_control)
BELIEF = Argument(_convert_belief, _check_belief)
SERIES = {"model": MODEL, "observations": OBSERVATIONS, "controls": CONTROLS, "method": METHOD}
SEQUENCES = BATCH | {
    "observations": paddable(OBSERVATIONS._replace(check=_check_sequences)),
    "controls": CONTROLS._replace(check=_check_batch_controls),
    "method": METHOD,
}
