"""The beliefs at which the solver improves its policy: those along simulated paths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.batching import select
from probjax.mdp._dynamics import take
from probjax.pomdp._blocks import best_among, written
from probjax.pomdp._growing import Nodes
from probjax.pomdp._problem import Problem
from probjax.pomdp._walking import Simulator

NUM_PATHS = 16
STRETCH = 32
MAX_DEPTH = 16 * STRETCH

# A path follows one guide, and later another: the policy so far; what suits the true state; the
# way to a rare observation, which may be the one that tells; chance.
_POLICY, _INFORMED, _SEEKING, _RANDOM = range(4)
_PLANS = np.array(
    [(_SEEKING, _INFORMED)] * 4
    + [(_POLICY, _POLICY)] * 4
    + [(_INFORMED, _POLICY), (_INFORMED, _INFORMED), (_RANDOM, _POLICY), (_RANDOM, _INFORMED)] * 2,
    np.int32,
)
_NUM_SEEKERS = 4
_SLIPS = np.array([0, 0.05, 0.2])
_IMPATIENCE = 0.95


def explore(
    key: PRNGKeyArray,
    simulator: Simulator,
    nodes: Nodes,
    informed_actions: Int[Array, " S"],
    sightings: Float[Array, " O"],
    depth: Array,
    stop: Array,
    *,
    looks_first: bool,
) -> tuple[Float[Array, "STRETCH NUM_PATHS S"], Float[Array, " O"]]:
    """The last beliefs before step `stop` of paths that are `depth` long, and what they observed.

    The same key gives the same paths, as far as the policy is the same. If `looks_first`, a few
    paths observe the initial state, as the agent in a `World` does.
    """
    problem, paths = simulator.problem, jnp.arange(NUM_PATHS)
    dtype, num_actions = problem.initial.dtype, len(problem.rewards)
    uniforms = jax.random.uniform(key, (MAX_DEPTH + 2, 4, NUM_PATHS), dtype)
    (start, look, slip, turn), wish = uniforms[-1], uniforms[-2, 0, :_NUM_SEEKERS]
    slips = jnp.asarray(_SLIPS, dtype)[(slip * len(_SLIPS)).astype(jnp.int32)]
    rarities = jnp.cumsum((1 + sightings - sightings.min()) ** -2)
    targets = (rarities <= wish[:, None] * rarities[-1]).argmin(1).astype(jnp.int32)
    routes = _routes(problem, targets, depth)
    seekers = jnp.minimum(paths, _NUM_SEEKERS - 1)

    def step(t: Array, state: Any) -> Any:
        walkers, has_found, trail, counts = state
        slip, choice, move, look = uniforms[t]
        sought = take(routes, (walkers.states, seekers))
        random = (choice * num_actions).astype(jnp.int32)
        greedy = nodes.controller.actions[
            best_among(nodes.alphas, nodes.controller.count, walkers.beliefs)[1]
        ]
        options = jnp.stack([greedy, informed_actions[walkers.states], sought, random])
        turned = jnp.where(paths < _NUM_SEEKERS, has_found | (sought < 0), t >= 0.75 * turn * depth)
        guides = jnp.where(slip < slips, _RANDOM, jnp.where(turned, _PLANS[:, 1], _PLANS[:, 0]))
        actions = options[guides, paths]
        trail = written(trail, walkers.beliefs[None], t % STRETCH)
        walkers, seen = simulator.observe(simulator.move(walkers, actions, move)[0], actions, look)
        return walkers, has_found | (seen == targets[seekers]), trail, counts.at[seen].add(1)

    walkers = simulator.start(start)
    if looks_first:
        looked = simulator.observe(walkers, jnp.zeros(NUM_PATHS, jnp.int32), look)[0].beliefs
        walkers = walkers._replace(beliefs=select(paths[:, None] % 4 == 3, looked, walkers.beliefs))
    trail = jnp.zeros((STRETCH, *walkers.beliefs.shape), dtype)
    state = walkers, jnp.zeros(NUM_PATHS, bool), trail, jnp.zeros_like(sightings)
    return lax.fori_loop(jnp.int32(0), stop, step, state)[2:]


def _routes(problem: Problem, targets: Int[Array, " K"], depth: Array) -> Int[Array, "S K"]:
    """For each state, the action that soon leads to each target observation; -1 if none does."""
    actions = jnp.arange(len(problem.rewards), dtype=jnp.int32)
    chances = problem.emissions[:, targets].mT

    def sweep(_: Array, q_values: Array) -> Array:
        later = _IMPATIENCE * q_values.max(0)
        return lax.map(lambda a: problem.expect(jnp.maximum(chances[a], later), a), actions)

    q_values = lax.fori_loop(0, depth, sweep, jnp.zeros_like(chances))
    return jnp.where(q_values.max(0) > 0, q_values.argmax(0), -1).astype(jnp.int32)
