"""The best controller, and the cost of any."""

from typing import cast

from jax import Array
from jaxtyping import Float

from probjax._core.kernel import kernel
from probjax.lds._model import LDS, over_steps
from probjax.lqg import _arguments, _finite, _infinite
from probjax.lqg._arguments import require_constant, require_steps
from probjax.lqg._problem import Controller, Costs, Solution


@kernel(**_arguments.PROBLEM)
def solve(
    system: LDS,
    state_cost: Float[Array, "*T n n"],
    control_cost: Float[Array, "*T k k"],
    *,
    horizon: int | None = None,
    terminal_cost: Float[Array, "n n"] | None = None,
    max_iters: int = 100,
    tol: float | Array | None = None,
) -> Solution:
    """The controller u = offset - gain @ filtered mean with the least mean of s'Qs + u'Ru.

    Args:
        system: one with a `control` matrix.
        state_cost, control_cost: Q and R, symmetric and positive semi-definite.
        horizon: count steps 0 to horizon - 1. The system and the costs may then vary with time.
            None asks for the long-run mean, among controllers that keep the system stable.
        terminal_cost: the cost matrix of the state after the last control.
        max_iters, tol: as in `lds.steady_state`. A finite horizon does not use them.

    >>> plan = solve(LDS(0, 1, 1, 1, 1, 2, control=1), 1, 2)
    >>> [round(x.item(), 4) for x in (plan.gain, plan.cost_to_go, plan.expected_cost)]
    [0.5, 2.0, 3.0]
    """
    costs = Costs(state_cost, control_cost, terminal_cost)
    system = _over_horizon(system, costs, horizon)
    if horizon is None:
        return _infinite.solve(system, costs, max_iters, tol)
    return _finite.solve(system, costs, horizon)


@kernel(**_arguments.PROBLEM | {"horizon": _arguments.HORIZON_OF_GAIN}, gain=_arguments.CONTROLLER)
def expected_cost(
    system: LDS,
    gain: Float[Array, "*T k n"] | Solution,
    state_cost: Float[Array, "*T n n"],
    control_cost: Float[Array, "*T k k"],
    *,
    horizon: int | None = None,
    terminal_cost: Float[Array, "n n"] | None = None,
    max_iters: int = 100,
    tol: float | Array | None = None,
) -> Float[Array, ""]:
    """The mean of s'Qs + u'Ru per step when u = -gain @ filtered mean.

    In place of `gain`, a solution brings its offset too. A gain with a time axis sets the horizon.
    Without a horizon, the cost is inf unless the gain makes the system stable.
    The other arguments are those of `solve`.

    >>> system = LDS(0, 1, 1, 1, 1, 2, control=1)
    >>> [round(expected_cost(system, gain, 1, 2).item(), 4) for gain in (0.5, 1, 3)]
    [3.0, 4.0, inf]
    """
    costs, controller = Costs(state_cost, control_cost, terminal_cost), cast(Controller, gain)
    system = _over_horizon(system, costs, horizon)
    require_steps(horizon, gain=controller.gain)
    if horizon is None:
        return _infinite.evaluate(system, costs, controller, max_iters, tol)
    return _finite.evaluate(system, costs, controller, horizon)


def _over_horizon(system: LDS, costs: Costs, horizon: int | None) -> LDS:
    require_steps(horizon, state_cost=costs.state, control_cost=costs.control)
    if horizon is None:
        require_constant(system)
        return system
    return over_steps(system, horizon, last_move=costs.terminal is not None, name="system")
