"""The beliefs at which the solver improves its policy: those along simulated paths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from probjax._numerics.linalg import dot, unless_zero
from probjax._numerics.scan import written
from probjax.mdp._dynamics import take
from probjax.pomdp._blocks import best_among
from probjax.pomdp._growing import Nodes
from probjax.pomdp._informed import QValues
from probjax.pomdp._problem import Problem
from probjax.pomdp._walking import Simulator, Walkers

NUM_PATHS = 16
STRETCH = 32
MAX_DEPTH = 16 * STRETCH

# A path follows one guide, and from a random step on another: the policy so far; what suits the
# true state; the way to a rare observation, which may be the one that tells; chance. Now and then
# it slips, by chance or to take the action that tells most.
_POLICY, _INFORMED, _SEEKING, _RANDOM = range(4)
_NUM_SEEKERS = 4
_PLANS = np.array(
    [(_SEEKING, _INFORMED)] * _NUM_SEEKERS
    + [(_POLICY, _POLICY)] * 3
    + [(_POLICY, _INFORMED), (_INFORMED, _POLICY)] * 3
    + [(_RANDOM, _POLICY), (_RANDOM, _INFORMED), (_INFORMED, _INFORMED)],
    np.int32,
)
_SLIPS = np.array([0, 0.05, 0.2])
_CURIOSITIES = np.array([0, 0.2, 0.5])
_IMPATIENCE, _LEAST_NATS, _CERTAIN = 0.95, 0.01, 0.999


class Explorer(NamedTuple):
    """What guides the paths throughout a solve.

    Attributes:
        informed: the action that suits each state.
        noise: the entropy of the observation, given the action and the state.
    """

    simulator: Simulator
    informed: Int[Array, " S"]
    noise: Float[Array, "A S"]
    absorbing: Bool[Array, " S"]

    @classmethod
    def of(cls, problem: Problem, q_values: QValues) -> Explorer:
        states = jnp.arange(len(problem.initial))
        places = states[:, None] if problem.successors is None else problem.successors
        absorbing = ~((problem.probs > 0) & (places != states)).any((0, 1))
        noise = _entropy(problem.emissions)
        return cls(Simulator.of(problem), q_values.argmax(0).astype(jnp.int32), noise, absorbing)

    def most_telling(self, beliefs: Float[Array, "P S"], otherwise: Int[Array, " P"]) -> Array:
        """The action whose observation says most about the state, if that is not `otherwise`."""
        chances = dot(self.simulator.problem.emissions, beliefs.T)
        told = _entropy(chances) - dot(self.noise, beliefs.T)
        is_better = told.max(0) > told[otherwise, jnp.arange(len(beliefs))] + _LEAST_NATS
        return jnp.where(is_better, told.argmax(0), otherwise).astype(jnp.int32)


def explore(
    key: PRNGKeyArray,
    explorer: Explorer,
    nodes: Nodes,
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
    simulator, problem, paths = explorer.simulator, explorer.simulator.problem, np.arange(NUM_PATHS)
    dtype, num_actions = problem.initial.dtype, len(problem.rewards)
    uniforms = jax.random.uniform(key, (MAX_DEPTH + 1, 6, NUM_PATHS), dtype)
    start, look, slip, curiosity, haste, wish = uniforms[-1]
    slips, curiosities = _among(_SLIPS, slip), _among(_CURIOSITIES, curiosity)
    turn_rates = (0.5 * depth) ** -haste / 2
    rarities = jnp.cumsum((1 + sightings - sightings.min()) ** -2)
    targets = (rarities <= wish[:_NUM_SEEKERS, None] * rarities[-1]).argmin(1).astype(jnp.int32)
    routes, seekers = _routes(problem, targets, depth), np.minimum(paths, _NUM_SEEKERS - 1)

    def step(t: Array, state: Any) -> Any:
        (states, beliefs), turned, trail, counts = state
        slip, choice, move, look, turn, start = uniforms[t]
        trail = written(trail, beliefs[None], t % STRETCH)
        best = best_among(nodes.alphas, nodes.controller.used, beliefs)[1]
        sought, random = take(routes, (states, seekers)), (choice * num_actions).astype(jnp.int32)
        options = [nodes.controller.actions[best], explorer.informed[states], sought, random]
        turned |= jnp.where(paths < _NUM_SEEKERS, sought < 0, turn < turn_rates)
        guides = jnp.where(slip < slips, _RANDOM, jnp.where(turned, _PLANS[:, 1], _PLANS[:, 0]))
        actions = jnp.stack(options)[guides, paths]
        actions = jnp.where(
            1 - slip < curiosities, explorer.most_telling(beliefs, actions), actions
        )

        # A path that has nothing left to learn or do starts again.
        is_over = explorer.absorbing[states] & (take(beliefs, (paths, states)) > _CERTAIN)
        moved = simulator.move(Walkers(states, beliefs), actions, move)[0]
        walkers, seen = simulator.observe(moved, actions, look)
        turned = (turned | ((paths < _NUM_SEEKERS) & (seen == targets[seekers]))) & ~is_over
        return (
            _where(is_over, simulator.start(start), walkers),
            turned,
            trail,
            counts.at[seen].add(1),
        )

    walkers = simulator.start(start)
    if looks_first:
        looked = simulator.observe(walkers, jnp.zeros(NUM_PATHS, jnp.int32), look)[0]
        walkers = _where(paths % 4 == 3, looked, walkers)
    trail = jnp.zeros((STRETCH, *walkers.beliefs.shape), dtype)
    state = walkers, jnp.zeros(NUM_PATHS, bool), trail, jnp.zeros_like(sightings)
    return lax.fori_loop(jnp.int32(0), stop, step, state)[2:]


def _entropy(probs: Float[Array, "A O N"]) -> Float[Array, "A N"]:
    return -(probs * unless_zero(jnp.log, probs)).sum(1)


def _among(choices: np.ndarray, uniforms: Array) -> Array:
    return jnp.asarray(choices, uniforms.dtype)[(uniforms * len(choices)).astype(jnp.int32)]


def _where(flags: Any, chosen: Walkers, otherwise: Walkers) -> Walkers:
    states = jnp.where(flags, chosen.states, otherwise.states)
    return Walkers(states, jnp.where(flags[:, None], chosen.beliefs, otherwise.beliefs))


def _routes(problem: Problem, targets: Int[Array, " K"], depth: Array) -> Int[Array, "S K"]:
    """For each state, the action that soon leads to each target observation; -1 if none does."""
    actions = jnp.arange(len(problem.rewards), dtype=jnp.int32)
    chances = problem.emissions[:, targets].mT

    def sweep(_: Array, q_values: Array) -> Array:
        later = _IMPATIENCE * q_values.max(0)
        return lax.map(lambda a: problem.expect(jnp.maximum(chances[a], later), a), actions)

    q_values = lax.fori_loop(0, depth, sweep, jnp.zeros_like(chances))
    return jnp.where(q_values.max(0) > 0, q_values.argmax(0), -1).astype(jnp.int32)
