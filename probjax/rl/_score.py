"""The REINFORCE estimate of a policy's gradient, with its standard error."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._core.pytree import Pytree
from probjax._numerics.words import seed_of
from probjax.envs import Env
from probjax.rl._episodes import Episodes
from probjax.rl._given_policy import POLICY, actor_of
from probjax.rl._networks import ValueFunction
from probjax.rl._policies import Policy
from probjax.rl._simulator import DISCOUNT, ENV, Simulator
from probjax.rl._walking import Trajectory

# Each episode under way holds a gradient of its own.
_ENTRIES_AT_ONCE = 2**18


class Gradient(Pytree):
    """An estimate, in the shape of the probabilities or of `policy.network.params`."""

    mean: Any
    standard_error: Any


def _check_policy(name: str, policy: Any, arguments: Arguments) -> Any:
    policy = POLICY.check(name, policy, arguments)
    is_random = isinstance(policy, Policy) and policy.actor().num_words > 0
    if not (is_random or getattr(policy, "ndim", None) == 2):
        raise ValueError(f"{name} must be probabilities [S, A], or an agent's stochastic policy")
    return policy


def _convert_policy(name: str, policy: Any) -> Any:
    is_function = callable(policy) and not isinstance(policy, Policy)
    return jax.tree_util.Partial(policy) if is_function else POLICY.convert(name, policy)


def _convert_baseline(name: str, baseline: Any) -> Any:
    return baseline if isinstance(baseline, ValueFunction) else as_floats(name, baseline)


def _check_baseline(name: str, baseline: Any, arguments: Arguments) -> Any:
    if not isinstance(baseline, ValueFunction):
        size = Simulator(arguments["env"]).require_observations(f"a {name} that is a table")
        checks.require_finite(name, checks.with_shape(name, baseline, "S", (size,)))
    return baseline


@kernel(
    env=ENV,
    policy=Argument(_convert_policy, _check_policy),
    num_episodes=count(2),
    discount=DISCOUNT,
    baseline=Argument(_convert_baseline, _check_baseline),
    max_steps=count(1),
)
def reinforce_gradient(
    key: PRNGKeyArray,
    env: Env,
    policy: Float[Array, "S A"] | Policy,
    num_episodes: int,
    *,
    discount: float | Array | None = None,
    baseline: Float[Array, " S"] | ValueFunction | None = None,
    max_steps: int | None = None,
) -> Gradient:
    """An unbiased estimate of the gradient of an episode's expected discounted return.

    It is the mean of the sum over t of discount^t (G[t] - baseline(s[t])) grad log p(a[t] | s[t]).
    Probabilities are differentiated as given, as by `mdp.evaluate`, except where they are 0.

    >>> import probjax as pj
    >>> bandit = pj.envs.from_mdp(pj.mdp.MDP([[[1], [1]]], [[1, 3]], 0), [1])
    >>> slope = reinforce_gradient(jax.random.key(0), bandit, [[0.5, 0.5]], 40_000, baseline=[2])
    >>> slope.mean.round(1).tolist()
    [[1.0, 3.0]]
    """
    params = policy.network.params if isinstance(policy, Policy) else policy
    actor = policy.actor() if isinstance(policy, Policy) else actor_of(policy)
    episodes = Episodes(Simulator(env), actor, seed_of(key), jnp.asarray(discount), max_steps)

    def log_prob(params: Any, step: Trajectory, centred: bool) -> Array:
        """If `centred`, its gradient has a mean of 0 even though the probabilities are free."""
        if isinstance(policy, Policy):
            own = policy.replace(network=policy.network.replace(params=params))
            return own.score(own.network.inputs(step.observations), step.actions)[0]
        row = params[step.observations]
        return jnp.log(row[step.actions]) - centred * jnp.where(row > 0, row, 0).sum()

    def add(sums: Any, step: Trajectory, weight: Array) -> Any:
        scores = _plus(sums[0], 1, jax.grad(log_prob)(params, step, False))
        total = _plus(sums[1], weight * step.rewards, scores)
        if baseline is None:
            return scores, total
        seen = step.observations
        level = baseline.at(seen)[0] if isinstance(baseline, ValueFunction) else baseline[seen]
        return scores, _plus(total, -weight * level, jax.grad(log_prob)(params, step, True))

    size = max(
        2, min(num_episodes, _ENTRIES_AT_ONCE // sum(x.size for x in jax.tree.leaves(params)))
    )
    zeros = jax.tree.map(jnp.zeros_like, params)

    def chunk(moments: Any, start: Array) -> tuple[Any, Any]:
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        (_, totals), verdict = episodes.fold(add, (zeros, zeros), numbers)
        counts = numbers < num_episodes
        merged = jax.tree.map(lambda old, new: _merged(old, new, start, counts), moments, totals)
        return merged, verdict

    moments = jax.tree.map(lambda x: jnp.stack([x, x]), zeros)
    moments, verdicts = lax.scan(chunk, moments, jnp.arange(0, num_episodes, size, dtype=jnp.int32))
    episodes.require(verdicts)
    return Gradient(
        jax.tree.map(lambda x: x[0], moments),
        jax.tree.map(lambda x: jnp.sqrt(x[1] / num_episodes / (num_episodes - 1)), moments),
    )


def _plus(tree: Any, factor: Array | int, other: Any) -> Any:
    return jax.tree.map(lambda x, y: x + factor * y, tree, other)


def _merged(moments: Array, samples: Array, num_earlier: Array, counts: Array) -> Array:
    """A mean and the sum of squares about it, after those `samples` that count."""
    counted = counts.reshape(-1, *[1] * (samples.ndim - 1))
    mean = moments[0] + (counted * (samples - moments[0])).sum(0) / (num_earlier + counts.sum())
    squares = (counted * (samples - moments[0]) * (samples - mean)).sum(0)
    return jnp.stack([mean, moments[1] + jnp.maximum(squares, 0)])
