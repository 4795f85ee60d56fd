"""From a log of episodes to a policy: learn the tiger's world, plan in it, and act."""

import jax
import numpy as np
from jax import Array

from probjax import decision, pomdp

# A state is the tiger's side, and whether we have just listened. We hear left, right or nothing.
# The actions listen, open the left door and open the right one.
REWARDS, DISCOUNT = np.tile([[-1, -100, 10], [-1, 10, -100]], (2, 1)), 0.95


def tiger_world(accuracy: float, staying: float) -> decision.World:
    """`staying` is the chance that the tiger keeps its side while we listen."""

    def right_with(chance: float) -> np.ndarray:
        return np.array([[chance, 1 - chance], [1 - chance, chance]])

    anew = np.tile([0.5, 0.5, 0, 0], (4, 1))
    listening = np.kron([[0, 1], [0, 1]], right_with(staying))
    emissions = np.vstack([[[0, 0, 1]] * 2, right_with(accuracy) @ np.eye(2, 3)])
    return decision.World(anew[0], np.stack([listening, anew, anew], 1), emissions)


truth = tiger_world(accuracy=0.85, staying=1)
log_key, plan_key, act_key = jax.random.split(jax.random.key(0), 3)

# Log an agent that acts at random. The states are thrown away.
idle = np.tile([0.8, 0.1, 0.1], (3, 1))
log = jax.vmap(lambda key: decision.sample(key, truth, idle, 100))(jax.random.split(log_key, 300))
_, observations, actions = log

# The first guess need only say which state is which.
learned = decision.em(tiger_world(accuracy=0.6, staying=0.7), observations, actions).model
print(f"learned that hearing is right {learned.emissions[2, 0]:.2f} of the time, truly 0.85")

model = pomdp.from_world(learned, REWARDS, DISCOUNT)
plan = pomdp.solve(plan_key, model)


def episode(key: Array) -> Array:
    """The agent believes its learned model, and lives in the true one."""

    def step(carry: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], Array]:
        (state, belief), (move_key, hear_key) = carry, jax.random.split(key)
        action = pomdp.act(plan, belief)
        reached = jax.random.choice(move_key, 4, p=truth.transitions[state, action])
        heard = jax.random.choice(hear_key, 3, p=truth.emissions[reached])
        return (reached, pomdp.update(model, belief, action, heard)), model.rewards[state, action]

    keys = jax.random.split(key, 151)
    start = jax.random.choice(keys[0], 4, p=truth.initial), model.initial
    return jax.lax.scan(step, start, keys[1:])[1] @ DISCOUNT ** np.arange(150)


returns = jax.vmap(episode)(jax.random.split(act_key, 10_000))
best = pomdp.solve(plan_key, pomdp.from_world(truth, REWARDS, DISCOUNT)).lower_bound
print(f"earned {returns.mean():.2f} +/- {returns.std() / 100:.2f}; knowing the world, {best:.2f}")
