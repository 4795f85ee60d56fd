import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import lds, particle
from tests.particle.worlds import STEPS, Finite, assert_within_errors, gaussian, readings, varied
from tests.support import differences

KEY = jax.random.key(0)
REWARDS = np.random.default_rng(1).normal(size=(3, 2, 3))
DISCOUNTS = 0.8 ** np.arange(3)
# Each utility, its discount, and its value for all sequences of five states and four actions.
UTILITIES = {
    "step": (
        lambda s, a, following: jnp.asarray(REWARDS)[s, a, following],
        0.8,
        lambda s, a: REWARDS[s[:, 1:-1], a[:, 1:], s[:, 2:]] @ DISCOUNTS,
    ),
    "future": (lambda s: s.max() - s[0], 1, lambda s, a: s[:, 2:].max(1) - s[:, 2]),
    "trajectory": (lambda s: (s == s[0]).sum(), 1, lambda s, a: (s == s[:, :1]).sum(1)),
}


@pytest.mark.parametrize("kind", UTILITIES)
def test_utilities_in_a_finite_world_match_a_sum_over_trajectories(kind):
    finite, y, (utility, discount, value) = (
        Finite(np.random.default_rng(0)),
        [1, 0],
        UTILITIES[kind],
    )
    exact = []
    for action in range(2):
        states, actions, chances = finite.enumerate(y, [1, action], 5)
        exact.append(np.average(value(states, actions), weights=chances))
    options = {"utility_of": kind, "policy": finite.act, "horizon": 3, "discount": discount}
    got = particle.expected_utility(KEY, finite.world, utility, y, [1], candidates=2, **options)
    assert_within_errors(got.mean, got.standard_error, exact, 0.03)


def cost(state):
    return -(state**2)


def exact_utilities(system, y, pushes):
    belief = lds.filter(system, y)
    decay, noise = system.transition, system.transition_cov
    mean, variance = decay * belief.means[-1, 0], decay**2 * belief.covs[-1, 0, 0] + noise
    return -((mean + pushes) ** 2) - variance


def test_standard_errors_include_the_error_of_the_past():
    # The last move adds next to nothing, and the particles are copies of few first ones.
    (world, system), pushes = gaussian(decay=1, noise=1e-3), jnp.array([-3, 2, 3.0])
    y = readings(system, STEPS)

    def run(key):
        return particle.expected_utility(
            key, world, cost, y, 0 * y[1:], candidates=pushes, num_particles=1000
        )

    got, exact = jax.lax.map(run, jax.random.split(KEY, 200)), exact_utilities(system, y, pushes)
    gaps = got.mean.max(1, keepdims=True) - got.mean - (exact.max() - exact)
    for errors, stated in (got.mean - exact, got.standard_error), (gaps, got.gap_error):
        assert np.sqrt(np.mean(errors**2) / np.mean(stated**2)) == pytest.approx(1, abs=0.2)


def test_the_gradient_converges_to_the_exact_one_beside_a_forbidden_action():
    y = readings(gaussian()[1], STEPS)

    def utility(state, action, following):
        return jnp.where(action < 0, -jnp.inf, cost(following))

    def estimated(t, key):
        options = {"candidates": [t + 0.5, -1], "utility_of": "step", "num_particles": 20_000}
        got = particle.expected_utility(key, varied(t)[0], utility, y, 0 * y[1:], **options)
        return got.mean.max()

    exact = differences(lambda t: exact_utilities(varied(t)[1], y, t + 0.5).sum(), 0.01)[0]
    got = jax.lax.map(lambda key: jax.grad(estimated)(0.0, key), jax.random.split(KEY, 50))
    assert_within_errors(got.mean(), got.std() / 7, exact, 0.005)


def test_a_policy_acts_on_later_observations():
    # The first move leaves s ~ N(1 + push, 3/4). Pushing back by its reading leaves N(0, 5/4).
    world, pushes = gaussian(decay=1)[0], np.array([-1.0, 1.0])
    options = {"candidates": pushes, "policy": lambda key, y: -y, "horizon": 2, "discount": 0.5}
    got = particle.expected_utility(KEY, world, cost, [2.0], num_particles=40_000, **options)
    assert_within_errors(got.mean, got.standard_error, -((1 + pushes) ** 2) - 0.75 - 0.625, 0.06)


def test_the_best_action_avoids_what_is_forbidden_and_nan_is_refused():
    def utility(state, action, following):
        return jnp.where(action[1] > 0, -jnp.inf, cost(following)) + 0 * jnp.sqrt(action[1])

    world = gaussian()[0].replace(transition=lambda key, state, action: state + action[0])
    options = {"utility_of": "step", "num_particles": 1000}
    candidates = [[-1.0, 1], [-2, 0], [-0.5, 0]]
    best = particle.best_action(KEY, world, utility, [2.0], candidates=candidates, **options)
    assert best.tolist() == [-0.5, 0]
    with pytest.raises(ValueError, match=r"utility of candidates\[1\] is NaN"):
        particle.best_action(KEY, world, utility, [2.0], candidates=-np.eye(3, 2), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 2}, "needs a policy"),
        ({"horizon": 2, "policy": lambda key, y: y}, "candidates must be floats too"),
        ({"horizon": 2, "policy": lambda key, y: [0, 1]}, "the result of policy has shape"),
        ({"actions": [1]}, r"actions has shape \(1,\)"),
        ({"candidates": []}, "at least one action"),
        ({"horizon": 2, "policy": lambda key, y: 0, "utility_of": "future"}, "utility has shape"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        particle.expected_utility(KEY, gaussian()[0], cost, [0.0], **{"candidates": 2, **options})
