"""Many simulated agents at once, each with a true state and a belief."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._numerics.drawing import pick, thresholds
from probjax.mdp._dynamics import take
from probjax.pomdp._problem import Problem


class Walkers(NamedTuple):
    states: Int[Array, " N"]
    beliefs: Float[Array, "N S"]


class Simulator(NamedTuple):
    """A problem with the `thresholds` of its distributions."""

    problem: Problem
    starts: Float[Array, " S"]
    moves: Float[Array, "A S B"]
    signs: Float[Array, "A S O"]

    @classmethod
    def of(cls, problem: Problem) -> Simulator:
        return cls(
            problem, *map(thresholds, (problem.initial, problem.probs.mT, problem.emissions.mT))
        )

    def start(self, uniforms: Float[Array, " N"]) -> Walkers:
        initial = self.problem.initial
        beliefs = jnp.broadcast_to(initial, (len(uniforms), len(initial)))
        return Walkers(pick(self.starts, uniforms[:, None]), beliefs)

    def move(self, walkers: Walkers, actions: Array, uniforms: Array) -> tuple[Walkers, Array]:
        """The walkers after their actions, and the place of each new state among the successors."""
        successors = self.problem.successors
        branches = pick(take(self.moves, (actions, walkers.states)), uniforms[:, None])
        states = (
            branches
            if successors is None
            else take(successors, (actions, branches, walkers.states))
        )
        beliefs = self.problem.own_action(self.problem.predict, walkers.beliefs, actions)
        return Walkers(states, beliefs), branches

    def observe(self, walkers: Walkers, actions: Array, uniforms: Array) -> tuple[Walkers, Array]:
        """The walkers once they have seen their states, and what they saw."""
        seen = pick(take(self.signs, (actions, walkers.states)), uniforms[:, None])
        joint = walkers.beliefs * take(self.problem.emissions, (actions, seen))
        return Walkers(walkers.states, joint / joint.sum(1, keepdims=True)), seen
