import jax
import numpy as np
import pytest

import probjax as pj
from probjax import decision
from probjax.decision import World
from tests.decision.worlds import VARYING, random_world, tables
from tests.reference import decision as reference
from tests.support import assert_close

# Action 2 is never followed by a step.
SEEN = [[3, 0, -1, 1], [2], [1, 1, 0], [0, 3, 2, 2]]
TAKEN = [[0, 1, 1, 2], [2], [1, 0, 0], [0, 0, 1, 1]]
WEIGHTS = [1, 2, 0.5, 1]


def exact_counts(start):
    episodes = [reference.counts(start, *episode) for episode in zip(SEEN, TAKEN, strict=True)]
    return [np.tensordot(WEIGHTS, parts, 1) for parts in zip(*episodes, strict=True)]


@pytest.mark.parametrize("varying", ["constant", "all"])
def test_the_two_steps_equal_sums_over_trajectories(varying):
    world, _ = random_world(0, VARYING[varying], actions=3, steps=5)
    (seen, lengths), want = pj.pad(SEEN), exact_counts(tables(world))
    stats = decision.e_step(world, seen, pj.pad(TAKEN)[0], lengths=lengths, weights=WEIGHTS)
    assert_close(stats, want, 1e-5)
    improved = list(map(reference.frequencies, want[:3], tables(world), strict=True))
    assert_close(decision.m_step(world, stats), improved, 1e-5)
    got = decision.m_step(world, stats, learn="emissions")
    assert_close(got, [*tables(world)[:2], improved[2]], 1e-5)


@pytest.mark.parametrize(
    ("varying", "learn"), [("constant", None), ("transitions", ("initial", "emissions"))]
)
def test_em_repeats_them(varying, learn):
    world, _ = random_world(1, VARYING[varying], actions=3, steps=3)
    (seen, lengths), (taken, _) = pj.pad(SEEN), pj.pad([actions[:-1] for actions in TAKEN])
    options = {"lengths": lengths, "weights": WEIGHTS, "learn": learn, "max_iters": 3, "tol": 0}
    got, want = decision.em(world, seen, taken, **options), tables(world)
    for _ in range(3):
        improved = list(map(reference.frequencies, exact_counts(want)[:3], want, strict=True))
        want = improved if learn is None else [improved[0], want[1], improved[2]]
    assert_close((got.model, got.log_likelihood), (want, exact_counts(want)[3]), 1e-5)
    assert_close(got.model.transitions[..., 2, :], world.transitions[..., 2, :], 1e-6)


def test_fit_recovers_a_world():
    moves = [[[0.95, 0.05], [0.2, 0.8]], [[0.1, 0.9], [0.7, 0.3]]]
    world = World([0.8, 0.2], moves, [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]])
    policy = np.array([[0.8, 0.2], [0.5, 0.5], [0.3, 0.7]])
    log = jax.vmap(lambda key: decision.sample(key, world, policy, 20))
    _, seen, taken = log(jax.random.split(jax.random.key(0), 1000))
    fit = decision.fit(jax.random.key(1), seen, taken, 2, restarts=3)
    assert fit.converged
    assert (np.diff(fit.history) >= -1e-6 * abs(fit.log_likelihood)).all()
    initial, moves, emissions = tables(fit.model)
    order = np.argsort(-initial)
    assert_close([initial[order], moves[order][..., order], emissions[order]], world, 0.05)
