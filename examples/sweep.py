"""Sweep Q-learning over 100 seeds and five step sizes in one call, and plot the learning curves."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import probjax as pj

world = pj.problems.grid_world("...+\n.#.-\n....")
start = 7
env = pj.envs.from_mdp(world, jnp.arange(len(world.rewards)) == start)
step_sizes = jnp.array([0.003, 0.01, 0.05, 0.3, 0.9])


def train(key: Array, step_size: Array) -> tuple[Array, Array, Array]:
    """A learning curve, and the exact value of the greedy policy at its end."""
    run = pj.rl.q_learning(key, env, 20_000, step_size=step_size, epsilon=0.1, num_points=50)
    # A bad policy may never finish, so count 100 steps.
    return run.steps, run.returns, pj.mdp.evaluate_finite(world, run.policy, 100).values[start]


def main(path: str = "sweep.png") -> None:
    sweep = jax.jit(jax.vmap(jax.vmap(train, (0, None)), (None, 0)))
    steps, returns, values = sweep(jax.random.split(jax.random.key(0), 100), step_sizes)
    best = pj.mdp.solve(world).values[start]
    axis = Figure(layout="constrained").subplots()
    for step_size, curves, ends in zip(step_sizes, returns, values, strict=True):
        print(f"step size {step_size:.3f}: median policy {np.median(ends):.3f}, best {best:.3f}")
        pj.plot.curve(curves, steps=steps[0, 0], label=f"{step_size:.3g}", ax=axis)
    axis.axhline(best, color="gray", linestyle="--", label="optimum")
    axis.set(xlabel="steps", ylabel="return while exploring", ylim=(-0.8, 0.8))
    axis.set_title("Q-learning: the mean of 100 seeds, with 95% confidence")
    axis.legend(title="step size")
    axis.figure.savefig(path)
    print(f"the plot is in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
