"""Running a controller: one step at a time, or in a simulated loop."""

from typing import Any, cast

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._core.pytree import Pytree
from probjax._numerics.linalg import matvec
from probjax._numerics.scan import entry, scan, split_varying
from probjax.lds._model import LDS, Belief, Filtered, over_steps, varying_fields
from probjax.lds._sampling import draw_chance
from probjax.lds._series import drifts, expected_readings
from probjax.lds._step import Mean, condition_mean, propagate_mean
from probjax.lqg import _arguments
from probjax.lqg._finite import filter_steps
from probjax.lqg._problem import Controller, Solution


class Trajectory(Pytree):
    """One run of the closed loop.

    Attributes:
        states, observations, controls: what happened at each step.
        means: the filtered means, from which the controls were chosen.
        final_state: the state after the last control; None if the system leaves that move out.
    """

    states: Float[Array, "T n"]
    observations: Float[Array, "T m"]
    controls: Float[Array, "T k"]
    means: Float[Array, "T n"]
    final_state: Float[Array, " n"] | None


@kernel(controller=_arguments.CONTROLLER, belief=_arguments.MEAN, step=_arguments.STEP)
def act(
    controller: Solution | Float[Array, "*T k n"],
    belief: Belief | Filtered | Float[Array, " n"],
    step: int | Array | None = None,
) -> Float[Array, " k"]:
    """The control for a belief from `lds.update` or `lds.filter`, or for its mean.

    `controller` is a solution or a gain. One with a time axis needs the `step`, counted from 0.

    >>> act([[0.5, 1]], Belief([2, 3], [[1, 0], [0, 1]])).tolist()
    [-4.0]
    """
    law = cast(Controller, controller)
    if law.gain.ndim == 3:
        if step is None:
            raise ValueError(f"step must be given: the controller has {len(law.gain)} steps")
        law = entry(law, step)
    return law.control(cast(Array, belief))


@kernel(system=_arguments.SYSTEM, controller=_arguments.CONTROLLER, num_steps=count(1))
def simulate(
    key: PRNGKeyArray, system: LDS, controller: Solution | Float[Array, "*T k n"], num_steps: int
) -> Trajectory:
    """Draw a run in which each step observes, filters, and acts by a solution or a gain.

    The filter starts from the system's initial belief. The noise is that of `lds.sample`.

    >>> import jax
    >>> run = simulate(jax.random.key(0), LDS(0, 1, 1, 1, 1, 2, control=1), 0.5, 50)
    >>> run.states.shape, bool((run.controls == -0.5 * run.means).all())
    ((50, 1), True)
    """
    law = cast(Controller, controller)
    _arguments.require_steps(num_steps, controller=law.gain)
    has_last_move = all(len(array) == num_steps for array in varying_fields(system).values())
    system = over_steps(system, num_steps, name="system")
    start, noise, errors = draw_chance(key, system, num_steps)
    gains = filter_steps(system, num_steps).gains
    varying, merge = split_varying(law, (2, None if law.offset is None else 1))

    def step(carry: tuple[Array, Mean], inputs: Any) -> tuple[tuple[Array, Mean], Any]:
        (state, mean), (fields, law, gain, noise, error) = carry, inputs
        now = system.replace(**fields)
        mean = condition_mean(mean, gain, matvec(now.emission, state - mean.value) + error)
        control = merge(law).control(mean.value)
        drift = drifts(now, control)
        following = matvec(now.transition, state) + (noise + drift)
        predicted = propagate_mean(mean, now.transition, drift)
        return (following, predicted), (state, control, mean.value, following)

    first = start, Mean(system.initial_mean, jnp.zeros_like(start))
    inputs = varying_fields(system), varying, gains, noise, errors
    states, controls, means, following = scan(step, first, inputs)
    observations = expected_readings(system, states) + errors
    final_state = following[-1] if has_last_move else None
    return Trajectory(states, observations, controls, means, final_state)
