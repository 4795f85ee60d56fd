"""From a log with untried actions to a policy, and a credible interval for its value."""

import jax
import jax.numpy as jnp
import numpy as np

from probjax import bayes, envs, mdp, rl

# A machine is new, worn, poor or broken. We run it, service it or replace it.
DISCOUNT, ACTIONS = 0.9, np.array(["run", "service", "replace"])
RUN = [[0.7, 0.3, 0, 0], [0, 0.6, 0.4, 0], [0, 0, 0.5, 0.5], [0, 0, 0, 1]]
SERVICE = [[1, 0, 0, 0], [0.9, 0.1, 0, 0], [0.2, 0.6, 0.2, 0], [0, 0, 0.2, 0.8]]
PROFITS = [[10, 4, -10], [7, 4, -10], [3, 0, -10], [-5, -8, -10]]
truth = mdp.MDP(np.stack([RUN, SERVICE, [[1, 0, 0, 0]] * 4], 1), PROFITS, DISCOUNT)

# The log comes from a habit that mostly runs the machine until it breaks. Profits are noisy.
habit = np.array([[1, 0, 0], [0.7, 0.3, 0], [0.8, 0.2, 0], [0, 0, 1]])
walk_key, noise_key, worlds_key, check_key = jax.random.split(jax.random.key(1), 4)
log = rl.rollout(walk_key, envs.from_mdp(truth, [1, 0, 0, 0]), habit, 400)
profits = log.rewards + 2 * jax.random.normal(noise_key, log.rewards.shape)

belief = bayes.prior(4, 3, reward_scale=10)
belief = bayes.update(belief, log.observations, log.actions, profits, log.next_observations)
print(f"{(belief.visits == 0).sum()} of {belief.visits.size} actions were never tried")


def worlds(key: jax.Array) -> mdp.MDP:
    return jax.vmap(lambda key: bayes.sample(key, belief, DISCOUNT))(jax.random.split(key, 1000))


def values(models: mdp.MDP, policy: jax.Array) -> jax.Array:
    return jax.vmap(lambda model: mdp.evaluate(model, policy))(models)


# Each policy that is best in some world is a candidate. Compare their worst tenths in each state:
# one that counts on an untried action may do well on average, but not there.
models = worlds(worlds_key)
candidates = jnp.unique(jax.vmap(mdp.solve)(models).policy, axis=0)
floors = jnp.quantile(jax.vmap(values, (None, 0))(models, candidates), 0.1, axis=1).sum(1)
policy = candidates[floors.argmax()]

# Fresh worlds, so that the choice does not flatter the interval.
low, high = jnp.quantile(values(worlds(check_key), policy)[:, 0], jnp.array([0.05, 0.95]))
print("policy:", ", ".join(ACTIONS[np.asarray(policy)]))
print(f"worth {low:.1f} to {high:.1f} at 90%, truly {mdp.evaluate(truth, policy)[0]:.1f}")
print(f"the habit {mdp.evaluate(truth, habit)[0]:.1f}, the best {mdp.solve(truth).values[0]:.1f}")
