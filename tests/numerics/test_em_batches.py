import weakref

import jax
import numpy as np
import pandas as pd
import pytest

import probjax as pj
from probjax import decision, gmm, hmm, lds
from tests.models import hmm_sequence, points_near, random_gmm, random_hmm, random_lds
from tests.support import assert_close, compiler_events, with_gaps

STEPS = {"tol": 0, "max_iters": 4}
PAIR = gmm.GMM([0.5, 0.5], [0, 8], [1, 1])


@pytest.mark.old_jax
def test_a_mixture_from_uneven_batches_equals_the_one_in_memory():
    rng = np.random.default_rng(0)
    model = random_gmm(rng, 3, 2)
    labels, x = points_near(rng, model, 600)
    x, weights = with_gaps(rng, x, 0.1), rng.integers(0, 3, 600)
    labels = np.where(rng.random(600) < 0.9, -1, labels)
    # One batch has no weight, one lacks a column, and one is empty.
    weights[100:140], x[140:170, 0] = 0, np.nan

    def batches():
        for part in np.split(np.arange(600), [100, 140, 170, 170, 400]):
            yield {"x": x[part], "weights": weights[part], "labels": labels[part]}

    options = {"covariance": "diag", "ridge": 1e-3}
    for more in STEPS, {"tol": 1e-4}:
        want = gmm.em(model, x, weights=weights, labels=labels, **options, **more)
        assert_close(gmm.em_batches(model, batches, **options, **more), want, 1e-5)


def test_extrapolated_em_takes_the_same_path_in_float64(float64):
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 2, "categorical")
    sequences = [hmm_sequence(rng, model, length, 0.1) for length in (70, 50, 33, 40, 64)]
    batch, lengths = pj.pad(sequences)
    want = hmm.em(model, batch, lengths=lengths)
    assert want.num_iters > 30
    idle = [{"observations": sequences[0], "weights": [0]}, {"observations": [[1]], "lengths": [0]}]

    def shuffled():
        return [*idle, *(sequences[i] for i in rng.permutation(5))]

    assert_close(hmm.em_batches(model, shuffled), want, 1e-6)


def test_a_time_varying_model_takes_shorter_sequences():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 2, "categorical").replace(transition=rng.dirichlet([2, 2], (11, 2)))
    sequences = [hmm_sequence(rng, model, length) for length in (5, 12, 9)]
    (batch, lengths), options = pj.pad(sequences), {"learn": "emission", **STEPS}
    want = hmm.em(model, batch, lengths=lengths, **options)
    assert_close(hmm.em_batches(model, sequences, **options), want, 1e-5)


def test_series_with_controls_equal_those_in_memory(float64):
    rng = np.random.default_rng(0)
    model, lengths = random_lds(rng, 2, 1, 1), np.array([30, 4, 21, 30, 0, 17])
    y, u = with_gaps(rng, rng.normal(size=(6, 30, 1)), 0.1), rng.normal(size=(6, 29, 1))
    # The unit of the controls, on which a leap depends, does not show in the first batch.
    u[0], u[1:], options = 0, 1e-4 * u[1:], {"tol": np.array(0.0), "max_iters": 24}
    batches = [
        {"observations": y[part], "controls": u[part], "lengths": lengths[part]}
        for part in (slice(1), slice(1, 3), slice(3, 6))
    ]
    want = lds.em(model, y, u, lengths=lengths, **options)
    assert_close(lds.em_batches(model, batches, **options), want, 1e-6)


def test_episodes_equal_those_in_memory_and_an_impossible_one_is_named():
    rng = np.random.default_rng(0)
    moves = rng.dirichlet([1, 1], (2, 2))
    world = decision.World([0.5, 0.5], moves, [[0.8, 0.2, 0], [0.3, 0.7, 0]])
    seen, taken = rng.integers(2, size=(2, 4, 20))

    def batches():
        return ({"observations": seen[i : i + 2], "actions": taken[i : i + 2]} for i in (0, 2))

    want = decision.em(world, seen, taken, **STEPS)
    assert_close(decision.em_batches(world, batches, **STEPS), want, 1e-5)
    seen[3, 7] = 2
    with pytest.raises(ValueError, match="in batch 1: observation 7 of episode 1"):
        decision.em_batches(world, batches, **STEPS)


def test_batches_are_not_kept_and_new_sizes_compile_nothing():
    alive, most = [], 0

    def batches(sizes):
        nonlocal most
        for size in (10, 11, *sizes):
            batch = np.arange(size, dtype=np.float32)
            alive.append(weakref.ref(batch))
            most = max(most, sum(ref() is not None for ref in alive))
            yield batch

    gmm.em_batches(PAIR, lambda: batches([40]), **STEPS)
    with compiler_events() as events:
        gmm.em_batches(PAIR, lambda: batches(range(33, 64)), **STEPS)
    assert events == []
    assert most <= 4


def test_not_converging_warns_and_progress_shows(capsys):
    with pytest.warns(pj.ConvergenceWarning, match="em_batches did not converge"):
        fit = gmm.em_batches(PAIR, [np.arange(10.0)], max_iters=1, progress=True)
    assert not fit.converged
    assert "EM" in capsys.readouterr().err


def test_bad_batches_are_refused():
    x, rng = np.arange(10.0), np.random.default_rng(0)
    once, sizes = iter([x, x]), iter([10, 10, 9])
    tables = [pd.DataFrame({name: x}) for name in "ab"]
    for error, message, batches in [
        (TypeError, "give the function that makes it", iter([x])),
        (TypeError, "of type ndarray", x),
        (TypeError, "of type NoneType", lambda: None),
        (ValueError, "in batch 1: .* not a NoneType", [x, None]),
        (ValueError, "no batch has one in 0", [x * np.nan]),
        (ValueError, "gave other values", lambda: [rng.normal(size=10)]),
        (ValueError, "at least one batch", []),
        (ValueError, "same data on each pass", lambda: [x[: next(sizes)]]),
        (ValueError, "same data on each pass", lambda: once),
        (ValueError, "has data and weight", [{"x": x, "weights": 0 * x}]),
        (ValueError, "in batch 0: .* not a tuple", [(x, x)]),
        (ValueError, r"but has \('x', 'weight'\)", [{"x": x, "weight": x}]),
        (ValueError, r"in batch 1: the columns are \['b'\]", tables),
        (ValueError, r"in batch 2: .*x\[2\] is inf", [x, x[:9], [0, 1, np.inf]]),
        (ValueError, r"weights has shape \(2,\)", [x, x[:9], {"x": x[:3], "weights": x[:2]}]),
    ]:
        with pytest.raises(error, match=message):
            gmm.em_batches(PAIR, batches, **STEPS)
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda model: gmm.em_batches(model, [x]))(PAIR)
