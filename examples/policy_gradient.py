"""Learn to run an elevator by exact policy gradients, taken straight through `evaluate`."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

import probjax as pj

model = pj.problems.elevator()
# The gradient fades as the softmax saturates. Adam with a short memory keeps its steps long.
optimizer = optax.adam(0.1, b2=0.9)


def cost(policy: Array) -> Array:
    """Discounted waiting, averaged over all starting states."""
    return -pj.mdp.evaluate(model, policy).mean()


@jax.jit
def step(logits: Array, state: optax.OptState) -> tuple[Array, optax.OptState]:
    slope = jax.grad(lambda logits: cost(jax.nn.softmax(logits)))(logits)
    updates, state = optimizer.update(slope, state)
    return optax.apply_updates(logits, updates), state


logits = jnp.zeros(model.rewards.shape)
state = optimizer.init(logits)
print(f"random actions   cost {cost(jax.nn.softmax(logits)):.4f}")
for _ in range(300):
    logits, state = step(logits, state)

print(f"nearest call     cost {cost(pj.problems.nearest_call()):.4f}")
print(f"policy gradient  cost {cost(jax.nn.softmax(logits)):.4f}")
print(f"optimum          cost {-pj.mdp.solve(model).values.mean():.4f}")
