import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.exploration import coverage
from probjax import bayes, mdp
from tests.reference import bayes as reference
from tests.support import assert_close

KEY, S, A = jax.random.key(0), 5, 2
each_kind = pytest.mark.parametrize("slots", [None, 3], ids=["dense", "sparse"])


def random_log(length=60):
    """Each action has up to three successors, and the last state is never left."""
    rng = np.random.default_rng(0)
    states, actions = rng.integers(S - 1, size=length), rng.integers(A, size=length)
    next_states = (states + actions + rng.integers(states % 3 + 1)) % S
    return states, actions, rng.normal(states - actions, 2), next_states


@jax.jit
def samples(belief):
    keys = jax.random.split(KEY, 20_000)
    noise = jax.vmap(bayes.sample_noise, (0, None))(keys, belief)
    return jax.vmap(bayes.sample, (0, None, None))(keys, belief, 0.9), noise


def dense(transitions):
    return (transitions.probs[..., None] * np.eye(S)[transitions.next_states]).sum(-2)


@pytest.mark.old_jax
def test_the_dense_posterior_is_the_conjugate_one():
    states, actions, rewards, next_states = log = random_log()
    own = {"mean": 1.0, "scale": 3.0, "noise": 2.0}
    options = {f"reward_{name}": value for name, value in own.items()}
    concentration = np.array([0.05, 0.5, 1, 2, 0.2])
    belief = bayes.prior(S, A, concentration=concentration, noise_count=3, **options)
    belief = bayes.update(belief, *log)
    model, (drawn, noise) = bayes.mean(belief, 0.9), samples(belief)
    chex.assert_shape([model.transitions, drawn.rewards], [(S, A, S), (20_000, S, A)])
    weights = reference.counts((S, A), states, actions, next_states) + concentration
    assert_close(model.transitions, weights / weights.sum(-1, keepdims=True), 1e-6)
    for s, a in (0, 0), (2, 1), (S - 1, 0):
        seen = rewards[(states == s) & (actions == a)]
        means, variances = reference.normal_gamma(seen, **own, noise_count=3)
        assert model.rewards[s, a] == pytest.approx(means.mean(), abs=1e-6)
        marginal = stats.beta(weights[s, a, 1], weights[s, a].sum() - weights[s, a, 1])
        draws = drawn.rewards[:, s, a], noise[:, s, a] ** 2, drawn.transitions[:, s, a, 1]
        for x, wanted in zip(draws, (means, variances, marginal), strict=True):
            assert stats.kstest(np.asarray(x, float), wanted.cdf).pvalue > 1e-3


@pytest.mark.parametrize(("concentration", "sparsity"), [(1, 2), (0.2, 0.5)])
def test_the_sparse_posterior_is_that_over_all_supports(concentration, sparsity):
    states, actions, _, next_states = log = random_log(20)
    belief = bayes.prior(S, A, max_successors=3, concentration=concentration, sparsity=sparsity)
    belief = bayes.update(belief, *log)
    counts = reference.counts((S, A), states, actions, next_states)
    want = np.apply_along_axis(reference.sparse_mean, -1, counts, 3, concentration, sparsity)
    np.testing.assert_allclose(bayes.mean(belief, 0.9).transitions, want, 2e-5)
    drawn = samples(belief)[0].transitions
    chex.assert_shape(drawn.probs, (20_000, S, A, 3))
    assert (np.diff(np.sort(drawn.next_states), axis=-1) > 0).all()
    np.testing.assert_allclose(dense(drawn).mean(0), want, atol=0.012)
    for pair in (0, 0), (1, 1), (S - 1, 0):
        masks, probs = reference.supports(counts[pair], 3, concentration, sparsity)
        shares = ((dense(drawn)[:, *pair, None] > 0) == masks).all(-1).mean(0)
        np.testing.assert_allclose(shares, probs, atol=0.012)


def test_the_sparse_posterior_keeps_its_digits_after_a_million_steps():
    belief, counts = bayes.prior(S, A, max_successors=3, concentration=0.2), np.eye(S)[0] * 1e6
    seen = belief.transitions.replace(counts=np.broadcast_to(counts[:3], (S, A, 3)))
    got = bayes.mean(belief.replace(transitions=seen), 0.9).transitions[0, 0]
    np.testing.assert_allclose(got, reference.sparse_mean(counts, 3, 0.2, 2), 1e-4)


@each_kind
@pytest.mark.old_jax
def test_single_steps_give_what_the_whole_log_gives_with_gaps_and_padding(slots):
    states, actions, rewards, next_states = log = random_log()
    states[3], actions[7], rewards[11], next_states[[0, 13]] = -1, -1, np.nan, -1
    start = bayes.prior(S, A, max_successors=slots)
    whole = bayes.update(start, *(x.reshape(6, 10) for x in log))
    stepwise = jax.lax.scan(lambda belief, step: (bayes.update(belief, *step), None), start, log)[0]
    halves = bayes.update(start, *(pd.Series(x[:30]).mask(x[:30] == -1) for x in log))
    halves = bayes.update(halves, *(list(x[30:]) for x in log))
    want = reference.counts((S, A), states, actions, next_states)
    paid = rewards[(states == 1) & (actions == 0) & ~np.isnan(rewards)]
    for belief in whole, stepwise, halves:
        np.testing.assert_array_equal(belief.transitions.all_counts(), want)
        assert belief.visits.sum() == 57
        assert_close(belief.observed.table[..., :4], whole.observed.table[..., :4], 1e-6)
        moments = [len(paid), paid.mean(), paid.max(), len(paid) * paid.var()]
        np.testing.assert_allclose(belief.observed.table[1, 0, :4], moments, 1e-5)


def test_moments_stay_right_over_millions_of_steps_far_from_zero():
    rewards = (1000 + (np.random.default_rng(0).random(3_000_000) < 0.9)).astype(np.float32)
    zeros, start = np.zeros(len(rewards), np.int32), bayes.prior(1, 1)
    stepwise = jax.lax.scan(lambda m, r: (m.with_one(0, 0, r), None), start.observed, rewards)[0]
    for moments in bayes.update(start, zeros, zeros, rewards, zeros).observed, stepwise:
        assert moments.mean.item() == pytest.approx(rewards.mean(dtype=float), abs=1e-4)
        assert moments.squares.item() / 3e6 == pytest.approx(rewards.var(dtype=float), rel=1e-4)


@each_kind
@pytest.mark.parametrize("concentration", [1e-37, 1e-20, 1e-4])
def test_tiny_concentrations_give_sure_moves_to_any_state_and_finite_slopes(slots, concentration):
    belief = bayes.prior(S, A, max_successors=slots, concentration=concentration)
    drawn = samples(belief)[0].transitions
    probs = np.asarray(dense(drawn) if slots else drawn)
    np.testing.assert_allclose(probs.sum(-1), 1, 1e-6)
    np.testing.assert_allclose(probs.mean((0, 1, 2)), 1 / S, atol=0.004)
    assert probs.max(-1).mean() > 0.999
    np.testing.assert_allclose(bayes.mean(belief, 0.9).transitions, 1 / S, 1e-5)
    assert np.isfinite(slope(belief))


@jax.jit
def slope(belief):
    def first(concentration):
        own = belief.replace(transitions=belief.transitions.replace(concentration=concentration))
        return jax.tree.leaves(bayes.sample(KEY, own, 0.9).transitions)[-1][0, 0, 0]

    return jax.grad(first)(belief.transitions.concentration)


def test_the_gradient_of_samples_is_that_of_their_expectation():
    def share(weight):
        belief = bayes.prior(2, 1, concentration=jnp.array([weight, 0.7]))
        return samples(belief)[0].transitions[..., 0].mean()

    assert jax.grad(share)(0.4) == pytest.approx(0.7 / 1.1**2, rel=0.02)


def test_tied_rewards_have_the_curvature_of_nearly_tied_ones():
    def noise(rewards):
        belief = bayes.update(bayes.prior(1, 1), [0, 0], [0, 0], rewards, [0, 0])
        return bayes.sample_noise(KEY, belief)[0, 0]

    tied, near = jax.jit(jax.vmap(jax.hessian(noise)))(np.array([[1, 1], [1, 1.0001]]))
    assert_close(tied, near, 1e-3)


@pytest.mark.parametrize("options", [{"noise_count": 0.002}, {"reward_noise": 1e-8}])
def test_extreme_reward_priors_give_finite_samples(options):
    belief = bayes.update(bayes.prior(S, A, **options), [0, 0], [0, 0], [1e12, 2e12], [0, 0])
    chex.assert_tree_all_finite(samples(belief))


def test_an_ending_without_a_next_state_is_refused():
    with pytest.raises(ValueError, match="a terminated step must have a next state"):
        bayes.update(bayes.prior(S, A), 0, 0, 1, -1, terminated=True)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_unit_of_reward_changes_nothing_else(unit):
    def rewards(unit):
        states, actions, paid, next_states = random_log()
        belief = bayes.prior(S, A, reward_scale=unit)
        belief = bayes.update(belief, states, actions, unit * paid, next_states)
        return bayes.sample(KEY, belief, 0.9).rewards / unit

    assert_close(rewards(unit), rewards(1.0), 1e-5)


@each_kind
def test_known_rewards_forbidden_actions_and_endings_reach_the_models(slots):
    paid = np.broadcast_to(np.arange(S, dtype=float), (S, A, S)).copy()
    paid[0, 1, 2] = -np.inf
    belief = bayes.prior(S, A, max_successors=slots, rewards=paid, terminal=[3])
    belief = bayes.update(belief, [0, 1], [0, 1], [9, 9], [1, 4], terminated=[False, True])
    for model in bayes.mean(belief, 0.9), bayes.sample(KEY, belief, 0.9):
        reached = getattr(model.transitions, "next_states", np.broadcast_to(range(S), (S, A, S)))
        np.testing.assert_array_equal(model.rewards[1:3], reached[1:3])
        q_values = mdp.solve(model).q_values
        assert q_values[0, 1] == -np.inf
        np.testing.assert_array_equal(q_values[3:], 0)


def test_a_memoryless_belief_shares_its_counts_and_its_draws():
    belief = bayes.prior(2, 2, memoryless=True, concentration=[1, 0])
    belief = bayes.update(belief, [0, 1], [1, 1], [0, 0], [1, 1])
    assert_close(bayes.mean(belief, 1).transitions, np.array([[[1, 0], [1 / 3, 2 / 3]]] * 2), 1e-6)
    first, second = bayes.sample(KEY, belief, 1).transitions
    assert (first == second).all()
    assert first[0].tolist() == [1, 0]


@each_kind
def test_credible_intervals_cover_as_often_as_they_claim(slots):
    covered = coverage(bayes.prior(4, 2, max_successors=slots), KEY, 1500, 30, 39)
    assert covered.mean() == pytest.approx(0.9, abs=3 * (0.09 / 1500) ** 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concentration": 0}, "concentration must be finite and at least"),
        ({"concentration": np.zeros(S)}, "positive entry in each row"),
        ({"concentration": [1, 1]}, r"concentration has shape \(2,\)"),
        ({"concentration": np.ones(S), "max_successors": 2}, "in a sparse prior"),
        ({"concentration": 1e6, "max_successors": 2}, "at most 100"),
        ({"reward_noise": 1e-12}, "within a factor of 1e9"),
        ({"terminal": [0, 0, 0, 0, 1]}, "or a mask of booleans"),
        ({"sparsity": 1}, "give max_successors too"),
        ({"rewards": np.ones((A, S))}, r"rewards has shape \(2, 5\)"),
        ({"rewards": -np.inf}, "allow an action in each state"),
        ({"rewards": 1, "reward_scale": 2}, "reward_scale is for unknown rewards"),
        ({"reward_noise": -1}, "reward_noise must be from 1e-15"),
        ({"terminal": [S]}, "terminal must hold indices from 0 to 4"),
    ],
)
def test_a_bad_prior_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bayes.prior(S, A, **options)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (([0, S], [0, 0], [0, 0], [0, 0]), r"states\[1\] is 5"),
        (([0, 0], [0, 0], [0, np.inf], [0, 0]), "rewards must have no inf"),
        (([0, 0], [0, 0], [0, 0], [0]), r"next_states has shape \(1,\)"),
        (([0, 0], [0, 0], [0, 0], [1, 2]), "more than max_successors = 1"),
        (([0, 1], [0, 1], [0, 0], [1, 2]), "action 1 is forbidden in state 1"),
        (([0, 4], [0, 0], [0, np.nan], [1, 2]), "state 4 ends episodes"),
        ((4, 0, 0, 1), "state 4 ends episodes"),
        (([0, 0], [0, 0], [0, 1e30], [1, 1]), "change their unit"),
    ],
)
def test_a_bad_log_is_refused_or_if_traced_spoils_the_belief(log, message):
    mean = np.where(np.arange(S * A).reshape(S, A) == 3, -np.inf, 0)
    belief = bayes.prior(S, A, max_successors=1, reward_mean=mean, terminal=[4])
    with pytest.raises(ValueError, match=message):
        bayes.update(belief, *log)
    if "shape" not in message:
        assert np.isnan(jax.jit(bayes.update)(belief, *map(np.array, log)).visits).all()


def test_what_would_not_fit_is_refused():
    with pytest.raises(ValueError, match="choose the sparse prior"):
        bayes.prior(10**6, 4)
    large = bayes.prior(20_000, 1, max_successors=2)
    chex.assert_shape(bayes.sample(KEY, large, 0.9).transitions.probs, (20_000, 1, 2))
    with pytest.raises(ValueError, match="draw samples"):
        bayes.mean(large, 0.9)
    belief = bayes.prior(1, 1)
    full = belief.replace(transitions=belief.transitions.replace(counts=[[[2**24 - 1]]]))
    with pytest.raises(ValueError, match="counted 16,777,215 times"):
        bayes.update(full, 0, 0, 0, 0)
