import jax
import numpy as np
import pytest

from probjax import bayes
from tests.reference import bayes as reference
from tests.support import assert_close


def bandit(arms):
    paid = np.broadcast_to([0, 1], (2, len(arms), 2))
    return bayes.prior(2, len(arms), memoryless=True, concentration=arms, rewards=paid)


@pytest.mark.parametrize(
    ("arms", "horizon"),
    [
        pytest.param(((1, 1), (1, 1)), 25, marks=pytest.mark.old_jax),
        (((1, 1), (9, 11), (0.5, 0.25)), 9),
        (((2, 3), (1, 1)), 1),
    ],
)
def test_plan_is_backward_induction_on_a_bernoulli_bandit(arms, horizon):
    want = reference.bandit(arms, horizon)
    for state in 0, 1:
        np.testing.assert_allclose(bayes.plan(bandit(arms), state, horizon), want, 1e-6)


def test_it_pays_to_try_an_unknown_arm_only_if_there_is_time_to_use_it():
    belief = bandit([[1, 1], [45, 55]])
    assert [int(bayes.plan(belief, 0, horizon).argmax()) for horizon in (1, 9)] == [1, 0]


@pytest.mark.parametrize(("slots", "known"), [(None, True), (None, False), (2, True)])
def test_plan_equals_the_whole_tree_from_every_state(slots, known):
    rng = np.random.default_rng(0)
    paid, weights = rng.normal(size=(3, 2, 3)), 0.1 + rng.random((3, 2, 3))
    paid[1, 0] = -np.inf
    options = {"rewards": paid} if known else {"reward_mean": paid[..., 0]}
    options |= {"max_successors": slots} if slots else {"concentration": weights}
    log = [0, 0, 1], [1, 1, 1], [0.5, 1, -1], [1, 2, 1]
    belief = bayes.update(bayes.prior(3, 2, **options), *log)
    counts = reference.counts((3, 2), log[0], log[1], log[3])
    paid = paid if known else np.repeat(bayes.mean(belief, 1).rewards[..., None], 3, -1)

    def predict(row, state, action):
        if slots:
            return reference.sparse_mean(row, slots, 1, 2)
        return (row + weights[state, action]) / (row + weights[state, action]).sum()

    for terminal in np.zeros(3, bool), np.arange(3) == 2:
        own = belief.replace(endings=terminal)
        got = jax.vmap(lambda state, own=own: bayes.plan(own, state, 4, discount=0.8))(np.arange(3))
        want = [reference.look_ahead(predict, counts, paid, terminal, s, 4, 0.8) for s in range(3)]
        assert_close(got, np.array(want), 1e-5)


def test_histories_that_a_sparse_prior_rules_out_give_no_nan():
    def value(reward):
        return bayes.plan(bayes.prior(3, 1, max_successors=1, rewards=reward), 0, 5)[0]

    assert jax.value_and_grad(value)(2.0) == pytest.approx((10, 5))


def test_a_plan_that_is_too_large_names_the_longest_horizon():
    belief = bayes.prior(50, 4)
    with pytest.raises(ValueError, match="horizon must be at most 3 for this belief"):
        bayes.plan(belief, 0, 20)
    np.testing.assert_array_equal(bayes.plan(belief, 0, 3), np.zeros(4))
    with pytest.raises(ValueError, match="state must hold indices from 0 to 49"):
        bayes.plan(belief, 50, 1)
