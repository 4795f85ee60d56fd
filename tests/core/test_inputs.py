"""What kernels accept and what they refuse."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from probjax import ConvergenceWarning, gmm, lds, mdp, pad

pytestmark = pytest.mark.old_jax

KEY = jax.random.key(0)
MIXTURE = gmm.GMM([0.5, 0.5], [[0, 0], [3, 3]], [np.eye(2)] * 2)
X = np.array([[0.0, 1], [2, 4], [3, 3], [1, -1]])
SYSTEM = lds.LDS([0, 0], np.eye(2), np.eye(2), np.eye(2), np.eye(2), np.eye(2))
PROBS = np.full((3, 2, 3), 1 / 3)
WORLD = mdp.MDP(PROBS, np.ones((3, 2)), 0.9)
INDEFINITE = [[1, 2], [2, 1]]
LARGE = np.zeros((5000, 2))


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def sparse(next_states):
    return WORLD.replace(transitions=mdp.Sparse(next_states, np.ones((3, 2, 1))))


@pytest.mark.parametrize(
    "x",
    [
        [[0, 1], [2, None]],
        ((0, 1), (2, float("nan"))),
        np.array([[0, 1], [2, np.nan]], np.float16),
        np.ma.masked_equal([[0, 1], [2, 99]], 99),
        jnp.array([[0, 1], [2, np.nan]]),
        pd.DataFrame({"a": [0, 2], "b": [1, None]}),
        pd.DataFrame({"a": [0, 2], "b": [1, None]}, dtype="Int64"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_containers_give_the_same_result(x):
    want = gmm.log_prob(MIXTURE, np.array([[0, 1], [2, np.nan]], np.float32))
    chex.assert_trees_all_equal(gmm.log_prob(MIXTURE, x), want)


def test_scalars_series_and_integers_stand_for_matrices():
    matrices = lds.LDS([0.0], [[4.0]], [[1.0]], [[2.0]], [[1.0]], [[3.0]])
    got = lds.log_likelihood(lds.LDS(0, 4, 1, 2, 1, 3), pd.Series([1, 2, 4]))
    assert got == lds.log_likelihood(matrices, [[1.0], [2.0], [4.0]])


def test_legacy_keys_and_lists_of_tracers_work():
    legacy, typed = (gmm.sample(key, MIXTURE, 3) for key in (jax.random.PRNGKey(0), KEY))
    chex.assert_trees_all_equal(legacy, typed)
    slope = jax.grad(lambda m: gmm.log_prob(gmm.GMM([1], [m], [1]), [2 * m])[0])(1.0)
    assert slope == pytest.approx(-1)


def test_float32_input_stays_float32_when_float64_is_on(float64):
    model = mdp.MDP(PROBS.astype(np.float32), np.ones(3, np.float32), 0.9)
    chex.assert_type(mdp.backup(model, np.ones(3, np.float32)), jnp.float32)
    chex.assert_type(mdp.backup(model, np.ones(3)), jnp.float64)


def test_rounded_probabilities_are_renormalised():
    rounded = WORLD.replace(transitions=PROBS * 1.00009)
    np.testing.assert_allclose(mdp.backup(rounded, [1e4] * 3), 9001, rtol=1e-6)
    rounded = MIXTURE.replace(weights=[0.49996, 0.49996])
    np.testing.assert_allclose(gmm.log_prob(rounded, X), gmm.log_prob(MIXTURE, X), rtol=1e-6)


BAD_CALLS = {
    "x has shape (4, 1), but must have shape [N, D] = (N, 2)": lambda: gmm.log_prob(
        MIXTURE, X[:, :1]
    ),
    "model.covs has shape (2, 3)": lambda: gmm.log_prob(MIXTURE.replace(covs=np.ones((2, 3))), X),
    "model.means has shape (3, 2)": lambda: gmm.log_prob(MIXTURE.replace(means=X[:3]), X),
    "sum to 1, but model.weights is [0.5 0.4]": lambda: gmm.log_prob(
        MIXTURE.replace(weights=[0.5, 0.4]), X
    ),
    "model.weights is [ 1.5 -0.5]": lambda: gmm.log_prob(MIXTURE.replace(weights=[1.5, -0.5]), X),
    "positive definite, but model.covs[1]": lambda: gmm.log_prob(
        MIXTURE.replace(covs=[np.eye(2), INDEFINITE]), X
    ),
    "x[2, 1] is inf": lambda: gmm.log_prob(MIXTURE, changed(X, (2, 1), np.inf)),
    "x[4000, 0] is -inf": lambda: gmm.log_prob(MIXTURE, changed(LARGE, (4000, 0), -np.inf)),
    "x has detail that float32 would erase: column 1": lambda: gmm.log_prob(
        MIXTURE, X + np.array([0, 1e9])
    ),
    "x must be a rectangular array": lambda: gmm.log_prob(MIXTURE, [[1, 2], [3]]),
    "x must hold real numbers": lambda: gmm.log_prob(MIXTURE, X * 1j),
    "x must have a value in every column": lambda: gmm.em(MIXTURE, X * [1, np.nan], max_iters=1),
    "with N at least 5": lambda: gmm.fit(KEY, X, 5),
    "num_components must be an integer of at least 1": lambda: gmm.fit(KEY, X, 0),
    "covariance must be one of": lambda: gmm.fit(KEY, X, 2, covariance="diagonal"),
    "learn must name some of": lambda: gmm.em(MIXTURE, X, learn=("mean",)),
    "labels must hold indices from -1 to 1, but labels[3] is 2": lambda: gmm.e_step(
        MIXTURE, X, labels=[0, 1, 1, 2]
    ),
    "labels must hold integer indices": lambda: gmm.e_step(MIXTURE, X, labels=[0, 1, 1, 0.5]),
    "weights[0] is -1": lambda: gmm.e_step(MIXTURE, X, weights=[-1, 1, 1, 1]),
    "key must be one PRNG key": lambda: gmm.sample(0, MIXTURE, 3),
    "observations has shape (4,)": lambda: lds.log_likelihood(SYSTEM, X[:, 0]),
    "observations has detail": lambda: lds.log_likelihood(
        SYSTEM, 1.7e9 + np.arange(2e5).reshape(-1, 2)
    ),
    "model.transition has shape (3, 3), but must have shape [n, n] = (2, 2)": lambda: (
        lds.initial_belief(SYSTEM.replace(transition=np.eye(3)))
    ),
    "an entry for each of 4 steps": lambda: lds.filter(
        SYSTEM.replace(emission=np.ones((5, 2, 2))), X
    ),
    "model.transition_cov must be symmetric and positive semi-definite": lambda: lds.initial_belief(
        SYSTEM.replace(transition_cov=INDEFINITE)
    ),
    "model.emission_cov must be symmetric": lambda: lds.initial_belief(
        SYSTEM.replace(emission_cov=[[1, 0.5], [0, 1]])
    ),
    "model.initial_cov must be": lambda: lds.initial_belief(
        SYSTEM.replace(initial_cov=np.diag([1e9, -1e-9]))
    ),
    "model.control is None": lambda: lds.filter(SYSTEM, X, X),
    "for one step": lambda: lds.predict(
        SYSTEM.replace(transition=np.ones((5, 2, 2))), (X[0], np.eye(2))
    ),
    "It looks like [A, S, S], pymdptoolbox's order": lambda: mdp.solve(
        WORLD.replace(transitions=PROBS.swapaxes(0, 1))
    ),
    "model.rewards has shape (2, 3)": lambda: mdp.solve(WORLD.replace(rewards=np.ones((2, 3)))),
    "sum to 1, but model.transitions[1, 0]": lambda: mdp.backup(
        WORLD.replace(transitions=changed(PROBS, (1, 0, 0), 0.4)), [0] * 3
    ),
    "model.transitions[2, 1] is [ 2. -1. 0.]": lambda: mdp.backup(
        WORLD.replace(transitions=changed(PROBS, (2, 1), [2, -1, 0])), [0] * 3
    ),
    "next_states[0, 0, 0] is 3": lambda: mdp.backup(sparse(np.full((3, 2, 1), 3)), [0] * 3),
    "next_states[0, 0, 0] is -1": lambda: mdp.backup(sparse(np.full((3, 2, 1), -1)), [0] * 3),
    "model.discount is 1.5": lambda: mdp.backup(WORLD.replace(discount=1.5), [0] * 3),
    "model.rewards[1] is nan": lambda: mdp.backup(WORLD.replace(rewards=[0, np.nan, 0]), [0] * 3),
    "an action in each state, but all are -inf in state 2": lambda: mdp.backup(
        WORLD.replace(rewards=changed(WORLD.rewards, 2, -np.inf)), [0] * 3
    ),
    "policy[1] is 2": lambda: mdp.evaluate(WORLD, [0, 2, 0]),
    "policy must take no forbidden action": lambda: mdp.evaluate(
        WORLD.replace(rewards=changed(WORLD.rewards, (0, 0), -np.inf)), [0, 0, 0]
    ),
    "tol must be finite and not negative": lambda: mdp.solve(WORLD, tol=-1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BAD_CALLS[message]()


def test_the_wrong_kind_of_argument_is_named():
    with pytest.raises(TypeError, match="model must be of type GMM, not LDS"):
        gmm.log_prob(SYSTEM, X)
    with pytest.raises(TypeError, match="n sets a size"):
        jax.jit(gmm.sample)(KEY, MIXTURE, 3)


def test_data_that_float32_holds_well_enough_is_accepted():
    rng = np.random.default_rng(0)
    for column in (np.full(900, 0.1), np.linspace(0, 1, 900), 1e5 + rng.normal(size=900)):
        chex.assert_tree_all_finite(gmm.log_prob(MIXTURE, np.stack([column, column], 1)))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_a_bad_constant_raises_under_a_transformation(transform):
    with pytest.raises(ValueError, match=r"model\.weights"):
        transform(lambda x: gmm.log_prob(gmm.GMM([0.5, 0.4], [0, 1], [1, 1]), x).sum())(X[:, 0])


def test_a_bad_traced_value_spoils_its_own_result_and_gradient():
    def score(weight):
        return gmm.log_prob(MIXTURE.replace(weights=[0.5, weight]), X).sum()

    values, slopes = jax.vmap(jax.value_and_grad(score))(jnp.array([0.5, 0.4]))
    assert np.isnan(values).tolist() == np.isnan(slopes).tolist() == [False, True]
    plan = jax.jit(mdp.solve)(sparse(np.full((3, 2, 1), 7)))
    assert np.isnan(plan.values).all()
    assert not plan.converged
    assert (plan.policy == -1).all()


@pytest.mark.parametrize(
    "run",
    [
        lambda **options: gmm.em(MIXTURE, np.arange(40.0).reshape(20, 2) ** 0.5 % 4, **options),
        lambda **options: mdp.value_iteration(mdp.MDP(np.eye(2)[:, None], [0, 1], 0.99), **options),
    ],
)
def test_iteration_warns_unless_asked_for_a_number_of_steps(run, capsys):
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not run(max_iters=2).converged
    assert not capsys.readouterr().err
    assert run(max_iters=700, tol=0, progress=True).num_iters == 700
    jax.effects_barrier()
    assert "100%" in capsys.readouterr().err


def test_a_fit_shows_its_starts_and_ends_complete(capsys):
    fit = gmm.fit(KEY, [0, 1, 9, 10], 2, covariance="diag", restarts=3, progress=True)
    jax.effects_barrier()
    starts, final = (bar.split("\r")[-1] for bar in capsys.readouterr().err.strip().split("\n"))
    assert re.match(r"starts: 100%.* 3/3", starts)
    assert re.match(rf"EM: 100%.* {fit.num_iters + 1}/{fit.num_iters + 1}", final)


def test_pandas_na_is_missing_wherever_it_stands():
    want = gmm.log_prob(MIXTURE, changed(X, (1, 0), np.nan))
    rows = [[0, 1], [pd.NA, 4], [3, 3], [1, -1]]
    for x in rows, pd.DataFrame(rows), pd.DataFrame(rows, dtype="Int64"):
        np.testing.assert_array_equal(gmm.log_prob(MIXTURE, x), want)


def test_labelled_rows_in_another_order_are_refused():
    table, weights = pd.DataFrame(X, index=[5, 6, 7, 8]), pd.Series([1, 2, 3, 4], [5, 6, 7, 8])
    with pytest.raises(ValueError, match=r"weights\.loc\[x\.index\]"):
        gmm.e_step(MIXTURE, table[::-1], weights=weights)
    for index in [0, 1, 2, 3], [5, 6, 5, 6], pd.MultiIndex.from_product([[5, 6], [0, 1]]):
        unrelated = gmm.e_step(MIXTURE, table, weights=weights.set_axis(index))
        chex.assert_trees_all_equal(unrelated, gmm.e_step(MIXTURE, table, weights=weights))


def test_a_ragged_list_and_a_groupby_are_told_how_to_pad():
    with pytest.raises(ValueError, match=r"probjax\.pad"):
        lds.em(SYSTEM, [X, X[:2]])
    with pytest.raises(TypeError, match="groupby"):
        pad(pd.DataFrame(X).groupby(0))


def test_a_call_of_the_wrong_form_is_refused_as_python_would():
    for arguments, options in [((MIXTURE,), {}), ((MIXTURE, X, X), {}), ((MIXTURE, X), {"x": X})]:
        with pytest.raises(TypeError, match="argument"):
            gmm.log_prob(*arguments, **options)
