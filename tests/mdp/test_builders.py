import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from probjax import mdp
from tests.reference import mdp as reference
from tests.support import as_numpy, assert_close, differences

S, A = 5, 2


def tables(model):
    return reference.tables(as_numpy(model), normalize=False)


def ring(p):
    """Step on by 1 or 2 with probability p, and earn the number of the state reached."""

    def successors(state, action):
        next_states = [(state + action + 1) % S, state]
        return next_states, (p, 1 - p), next_states

    return successors


def ring_tables(p):
    probs = np.stack([p * np.roll(np.eye(S), a + 1, 1) + (1 - p) * np.eye(S) for a in range(A)], 1)
    return probs, probs @ np.arange(S)


def broadcasting(state, action):
    next_states = (state[..., None] + (action[..., None] + 1) * np.array([1, 0])) % S
    probs = jnp.array([0.75, 0.25])
    return next_states, probs, (probs * next_states).sum(-1, keepdims=True)


def sure(state, action):
    assert (state.shape, state.dtype, action.shape, action.dtype) == ((), jnp.int32) * 2
    return (state + action + 1) % S, 1, (state + action + 1) % S


@pytest.mark.old_jax
@pytest.mark.parametrize(("successors", "p"), [(ring(0.75), 0.75), (broadcasting, 0.75), (sure, 1)])
def test_each_way_to_write_a_function_gives_its_tables(successors, p):
    assert_close(tables(mdp.from_function(successors, S, A, 0.9)), ring_tables(p), 0)


def test_a_function_keeps_float64_and_can_forbid(float64):
    def successors(state, action):
        return [0, state], [0.1, 0.9], jnp.where(action > state, -jnp.inf, 0.1)

    model = mdp.from_function(successors, 2, 2, 0.9)
    assert model.transitions.probs[1, 1].tolist() == [0.1, 0.9]
    assert model.rewards.tolist() == [[0.1, -np.inf], [0.1, 0.1]]


@pytest.mark.old_jax
def test_a_functions_parameters_pass_through_jit_vmap_and_grad():
    def value(p):
        return mdp.solve(mdp.from_function(ring(p), S, A, 0.9)).values[0]

    def exact(p):
        with jax.enable_x64():
            return reference.solve(as_numpy(mdp.MDP(*ring_tables(p), np.float64(0.9))))[0]

    chances = np.array([0.3, 0.8])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(chances)
    assert_close(values, np.array([exact(p) for p in chances]), 1e-4)
    assert_close(
        slopes, np.array([differences(lambda t, p=p: exact(p + t))[0] for p in chances]), 1e-4
    )


@pytest.mark.old_jax
def test_changes_to_a_closure_are_seen_and_arrays_compile_nothing(caplog):
    table, scale = np.arange(3, dtype=np.float32), [1]

    def successors(state, action):
        return state, 1, scale[0] * jnp.asarray(table)[state]

    def rewards():
        return np.asarray(mdp.from_function(successors, 3, 1, 0.9).rewards)[:, 0].tolist()

    assert rewards() == [0, 1, 2]
    table[0] = 7
    with jax.log_compiles():
        assert rewards() == [7, 1, 2]
    assert "Compiling" not in caplog.text
    scale[0] = 2
    assert rewards() == [14, 2, 4]


@pytest.mark.old_jax
def test_a_changed_derivative_rule_is_seen():
    def reward(x, slope):
        same = jax.custom_jvp(lambda x: x)
        same.defjvps(lambda tangent, *_: slope * tangent)
        return mdp.from_function(lambda s, a: (s, 1, jax.jit(same)(x)), 1, 1, 0.9).rewards.sum()

    assert [jax.grad(reward)(1.0, slope) for slope in (1.0, 2.0)] == [1, 2]


def test_overlapping_blocks_count_each_state_once():
    size, offsets = 1001, np.arange(512)

    def total(weight):
        model = mdp.from_function(lambda s, a: ((s + offsets) % size, 1 / 512, weight), size, 1, 0)
        return model.rewards.sum(), model.transitions.next_states

    slope, next_states = jax.grad(total, has_aux=True)(1.0)
    assert slope == size
    np.testing.assert_array_equal(next_states[:, 0], (np.arange(size)[:, None] + offsets) % size)


def test_a_large_model_needs_little_scratch_space():
    def successors(state, action):
        next_states = (7 * state + action + jnp.arange(8)) % 10**6
        return next_states, jax.nn.softmax(jnp.sin(next_states)), jnp.sort(jnp.cos(next_states))

    build = jax.jit(lambda: mdp.from_function(successors, 10**6, 8, 0.9))
    memory = build.lower().compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * memory.output_size_in_bytes


@pytest.mark.parametrize(
    ("successors", "sizes", "message"),
    [
        (None, (S, A), "successors must be a function"),
        (sure, (0, A), "num_states must be an integer of at least 1, but is 0"),
        (sure, (S, 2.0), "num_actions must be an integer of at least 1, but is 2.0"),
        (sure, (np.int32(2**30), np.int32(2)), "at most 2147483647.* = 2147483648"),
        (lambda s, a: None, (S, A), r"must return \(next_states, probs, rewards\), not None"),
        (lambda s, a: (s, 1), (S, A), "not 2 values"),
        (lambda s, a: (s, None, 0), (S, A), "probs must be an array of numbers, but is None"),
        (lambda s, a: ([s, [s, a]], 1, 0), (S, A), "next_states must be an array of numbers"),
        (lambda s, a: (s / 2, 1, 0), (S, A), "next_states must be integers.*float32"),
        (lambda s, a: ([[s]], 1, 0), (S, A), r"next_states has shape \(1, 1\)"),
        (lambda s, a: ([], [], 0), (S, A), r"next_states has shape \(0,\)"),
        (lambda s, a: ([s, a], [1, 0, 0], 0), (S, A), r"probs has shape \(3,\).*\(2,\)"),
        (lambda s, a: (s, 1, [0, 1]), (S, A), r"rewards has shape \(2,\).*\(1,\)"),
        (lambda s, a: (s if a else 0, 1, 0), (S, A), "must be written with jax.numpy"),
        (lambda s, a: (np.arange(S)[s], 1, 0), (S, A), "must be written with jax.numpy"),
    ],
)
def test_a_bad_function_or_size_is_explained(successors, sizes, message):
    with pytest.raises(ValueError, match=message):
        mdp.from_function(successors, *sizes, 0.9)


def random_tables():
    """Transitions and rewards [S, A, S], with rows of several lengths."""
    rng = np.random.default_rng(0)
    weights = rng.random((S, A, S)) * (rng.random((S, A, S)) < 0.4) + np.eye(S)[:, None]
    payments = rng.normal(size=(S, A, S)) * (rng.random((S, A, S)) < 0.7)
    return weights / weights.sum(-1, keepdims=True), payments


def per_action(table, kind=sparse.csr_array):
    return [kind(table[:, action]) for action in range(A)]


def stacked(table, kind=sparse.csr_array):
    return kind(table.reshape(S * A, S))


def in_object_array(table, kind):
    return np.fromiter(per_action(table, kind), object)


@pytest.mark.parametrize("form", [per_action, stacked, in_object_array])
@pytest.mark.parametrize("cls", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_scipy_format_gives_the_same_tables(layout, cls, form):
    (probs, payments), kind = random_tables(), getattr(sparse, f"{layout}_{cls}")
    model = mdp.from_scipy(form(probs, kind), form(payments, kind), 0.9)
    assert model.transitions.probs.shape == (S, A, (probs > 0).sum(-1).max())
    assert_close(tables(model), (probs, (probs * payments).sum(-1)), 1e-6)


def test_dense_rewards_take_each_shape_and_can_be_traced():
    transitions, table = stacked(random_tables()[0]), np.arange(S * A).reshape(S, A)
    build = jax.jit(lambda rewards: mdp.from_scipy(transitions, rewards, 0.9).rewards)
    for given, want in [(table, table), (table.ravel(), table), (table[:, 0], table[:, [0, 0]])]:
        np.testing.assert_array_equal(
            mdp.from_scipy(transitions, given.tolist(), 0.9).rewards, want
        )
        np.testing.assert_array_equal(build(given), want)


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_untidy_matrices_are_read_right_and_left_as_they_are(layout):
    places = [1, 0, 1, 2, 1, 2], [0, 4, 5, 6]
    transitions = sparse.csr_array(([0.25, 0.5, 0.25, 0, 1, 1], *places)).asformat(layout)
    rewards = sparse.csr_array((np.int8([100, 2, 100, 9, 3, 4]), *places)).asformat(layout)
    before = pickle.dumps((transitions, rewards))
    model = mdp.from_scipy(transitions, rewards, 0.9)
    assert pickle.dumps((transitions, rewards)) == before
    assert model.transitions.probs.shape == (3, 1, 2)
    probs, expected = tables(model)
    assert probs[:, 0].tolist() == [[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]]
    assert expected[:, 0].tolist() == [101, 3, 4]


@pytest.mark.parametrize("per_successor", [False, True])
def test_an_empty_row_forbids_its_action(per_successor):
    probs, _ = random_tables()
    probs[3, 1] = 0
    rewards = per_action(np.ones((S, A, S))) if per_successor else np.ones(S)
    q_values = mdp.backup(mdp.from_scipy(per_action(probs), rewards, 0.5), np.arange(S))
    want = np.where(probs.any(-1), 1 + 0.5 * probs @ np.arange(S), -np.inf)
    np.testing.assert_allclose(q_values, want, rtol=1e-6)


def test_a_large_matrix_stays_sparse_unless_one_row_is_long():
    size = 200_000
    stay = sparse.eye_array(size, dtype=int)
    model = mdp.from_scipy([stay, stay], [stay, 2 * stay], 0.9)
    np.testing.assert_array_equal(model.transitions.next_states[:, 1, 0], np.arange(size))
    assert np.asarray(model.rewards).sum() == 3 * size
    restart = sparse.vstack([stay.tocsr()[:-1], np.full((1, size), 1 / size)])
    with pytest.raises(ValueError, match="state 199999, action 1 has 200000 entries"):
        mdp.from_scipy([stay, restart], np.zeros(size), 0.9)


EYE = sparse.eye_array(2)


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        (np.eye(2), [0, 0], "transitions must be a SciPy sparse matrix.*ndarray"),
        ([], [0, 0], "a sequence of one or more"),
        ([EYE, np.eye(2)], [0, 0], r"transitions\[1\] must be a SciPy sparse matrix"),
        ([EYE, sparse.eye_array(3)], [0, 0], r"transitions\[1\] has shape \(3, 3\).*\(2, 2\)"),
        (sparse.eye_array(3, 2), [0, 0], r"transitions has shape \(3, 2\).*\[S \* A, S\]"),
        (sparse.csr_array((0, 0)), [], r"transitions has shape \(0, 0\)"),
        (1j * EYE, [0, 0], "transitions must hold real numbers"),
        (sparse.eye_array(2, k=1), [0, 0], "state 1 has only empty rows"),
        ([EYE, EYE], [0] * 4, r"rewards has shape \(4,\).*\[S, A\] = \(2, 2\)"),
        ([EYE, EYE], 1, r"rewards has shape \(\)"),
        ([EYE, EYE], [EYE], r"rewards must match.*\(2, 2\).*\(2, 1\)"),
    ],
)
def test_bad_matrices_are_explained(transitions, rewards, message):
    with pytest.raises(ValueError, match=message):
        mdp.from_scipy(transitions, rewards, 0.9)
