"""One small call of each public kernel, for the tests of what they all promise."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from probjax import bayes, decision, envs, gmm, hmm, lds, lqg, mdp, nonlinear, particle, pomdp, rl
from tests.calls_deciding import bayes_calls, decision_calls, lqg_calls, particle_calls, pomdp_calls
from tests.models import hmm_sequence, points_near, random_gmm, random_hmm, random_lds, random_mdp
from tests.support import with_gaps

MODULES = gmm, hmm, lds, mdp, nonlinear, decision, pomdp, lqg, particle, envs, rl, bayes
# These read Python objects, files or streams, not arrays.
NOT_KERNELS = {mdp.from_function, mdp.from_gymnasium, mdp.from_scipy, envs.from_gymnax}
NOT_KERNELS |= {pomdp.read, pomdp.read_header, pomdp.write}
NOT_KERNELS |= {module.em_batches for module in (gmm, hmm, lds, decision)}
ONLY_INTEGERS = {hmm.viterbi, hmm.sample_posterior, pomdp.act, particle.best_action}
ONLY_INTEGERS |= {decision.best_action, decision.sample, decision.sample_trajectories}
# This takes nothing that has a derivative.
NO_DERIVATIVE = ONLY_INTEGERS | {decision.fit}
# These trace the user's function on every call, in case what it closes over has changed.
RETRACED = {decision.estimate_utility, rl.rollout, rl.evaluate}
# The rest of this result depends on a choice of coordinates for the state, or of nodes to keep.
DETERMINED = {
    lds.fit: lambda fit: (fit.log_likelihood, fit.model.transition, fit.model.emission_cov),
    pomdp.solve: lambda plan: (plan.lower_bound, plan.upper_bound),
}


def bend(matrix, state):
    return jnp.sin(matrix @ state)


def damp(gains, key, observation):
    return jnp.tanh(gains @ observation)


def calls():
    """Kernel -> (array arguments, other arguments, the shapes of the result's leaves)."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    mixture = random_gmm(rng, 2, 3, separation=3)
    labels, x = points_near(rng, mixture, 60)
    x = with_gaps(rng, x.astype(float), 0.05)
    stats = gmm.Statistics(np.array([4.0, 6]), np.ones((2, 3)), 9 * mixture.covs, np.array(-1.0))
    system, y, u = random_lds(rng, 3, 2, 1), with_gaps(rng, x[:9, :2], 0.2), rng.normal(size=(9, 1))
    belief = lds.Belief(system.initial_mean, system.initial_cov)
    dense, sparse = random_mdp(rng, 6, 3), random_mdp(rng, 6, 3, width=2, reward_axes=3)
    curved = system.replace(
        transition=Partial(bend, system.transition), emission=Partial(bend, system.emission / 4)
    )
    level, walk = lds.LDS(0, 4, 0.8, 1, 1, 1), rng.normal(size=60).cumsum() + rng.normal(size=60)
    trials = rng.normal(size=(6, 15, 1)).cumsum(1) + 0.7 * rng.normal(size=(6, 15, 3))
    regression = lds.Regression(
        np.array([[9.0, 1], [1, 5]]), np.array([[1.0, 2]]), np.array([[7.0]])
    )
    first = lds.Regression(np.array([[2.0]]), np.array([[1.0]]), np.array([[3.0]]))
    sums = lds.Statistics(first, np.array(-1.0), regression, regression)
    chain, symbolic = random_hmm(rng, 2, "gaussian"), random_hmm(rng, 2, "categorical")
    chain = chain.replace(emission=hmm.Gaussian([[-2, 1], [2, 0.5]], [[1, 2], [1.5, 1]]))
    z, symbols = hmm_sequence(rng, chain, 60, 0.1), hmm_sequence(rng, symbolic, 9, 0.2)
    counts = hmm.Statistics(
        np.array([0.3, 0.7]), 1.0 + np.eye(2), np.ones((2, 4)).cumsum(1), np.array(-1.0)
    )

    track, states = [(9, 3), (9, 3, 3), ()], [(2,), (2, 2), (2, 2), (2, 2)]
    scalars, end = [(1,), *[(1, 1)] * 5], [(), (81,), (), ()]
    model, em = [(2,), (2, 3), (2, 3, 3)], {"max_iters": 80, "tol": 1e-12}
    fit, beliefs = [*model, (), (81,), (), ()], [(3,), (3, 3), (3, 3), (3,)]
    solution, policy = [(6,), (6,), (6, 3), (), (), ()], rng.dirichlet(np.ones(3), 6)
    deciding = decision_calls() | pomdp_calls() | lqg_calls() | particle_calls() | bayes_calls()
    swing, series = (key, envs.Pendulum(max_steps=4), Partial(damp, -u[:3, 0])), u[:, 0]
    return deciding | {
        rl.rollout: (swing, {"num_steps": 6}, [(6, 3), (6, 1), (6,), (6, 3), (6,), (6,)]),
        rl.evaluate: (swing, {"num_episodes": 3}, [(3,)]),
        rl.lambda_returns: ((series, np.array(0.9), series**2, np.array(0.7)), {}, [(9,)]),
        rl.gae: ((series[1:], np.array(0.9), np.array(0.7), series**2), {}, [(8,)]),
        gmm.log_prob: ((mixture, x), {}, [(60,)]),
        gmm.posterior: ((mixture, x), {}, [(60, 2)]),
        gmm.sample: ((key, mixture), {"n": 5}, [(5,), (5, 3)]),
        gmm.fit_labeled: ((x, labels), {"num_components": 2}, model),
        gmm.e_step: ((mixture, x), {}, [*model, ()]),
        gmm.m_step: ((mixture, stats), {}, model),
        gmm.em: ((mixture, x), em, fit),
        gmm.fit: ((key, x), {"num_components": 2, "restarts": 1, **em}, fit),
        gmm.bic: ((mixture, x), {}, [()]),
        gmm.condition: ((mixture, np.array([1.0, np.nan, np.nan])), {}, model),
        gmm.impute: ((mixture, x), {}, [(60, 3)]),
        hmm.log_likelihood: ((chain, z), {}, [()]),
        hmm.filter: ((symbolic, symbols), {}, [(9, 2), ()]),
        hmm.smooth: ((symbolic, symbols), {}, [(9, 2), ()]),
        hmm.viterbi: ((chain, z), {}, [(60,)]),
        hmm.update: ((chain, chain.initial, np.array([1.0, np.nan])), {}, [(2,)]),
        hmm.predict: ((chain, chain.initial), {}, [(2,)]),
        hmm.forecast: ((chain, chain.initial), {"num_steps": 3}, [(3, 2)]),
        hmm.sample: ((key, chain), {"num_steps": 9}, [(9,), (9, 2)]),
        hmm.sample_posterior: ((key, symbolic, symbols), {}, [(9,)]),
        hmm.e_step: ((symbolic, symbols), {}, [(2,), (2, 2), (2, 4), ()]),
        hmm.m_step: ((symbolic, counts), {}, [(2,), (2, 2), (2, 4)]),
        hmm.em: ((chain, z), em, [*states, *end]),
        hmm.fit: (
            (key, z),
            {"num_states": 2, "restarts": 1, "covariance": "diag", **em},
            [*states, *end],
        ),
        hmm.bic: ((symbolic, symbols), {}, [()]),
        lds.filter: ((system, y, u), {}, [*track, *beliefs]),
        lds.smooth: ((system, y, u), {}, track),
        lds.forecast: ((system, belief), {"num_steps": 9}, [*track[:2], (9, 2), (9, 2, 2)]),
        lds.sample_posterior: ((key, system, y, u), {}, [(9, 3)]),
        lds.steady_state: ((system,), {}, [(3, 2), (3, 3), (3, 3), (), ()]),
        lds.discretize: (
            (system.transition, system.transition_cov, u[:2, 0] ** 2),
            {},
            [(2, 3, 3)] * 2,
        ),
        lds.e_step: ((level, walk), {}, [*[(1, 1)] * 3, (), *[(2, 2), (1, 2), (1, 1)] * 2]),
        lds.m_step: ((level, sums), {}, scalars),
        lds.em: ((level, walk), {"learn": ("transition", "emission_cov"), **em}, [*scalars, *end]),
        lds.fit: (
            (key, trials),
            {"state_dim": 1, **em},
            [*scalars[:4], (3, 1), (3, 3), (1,), (3,), *end],
        ),
        nonlinear.filter: ((curved, y, u), {"method": "unscented"}, [*track, *beliefs]),
        nonlinear.smooth: ((curved, y, u), {}, track),
        nonlinear.log_likelihood: ((curved, y, u), {}, [()]),
        nonlinear.sample: ((key, curved), {"num_steps": 9}, [(9, 3), (9, 2)]),
        lds.log_likelihood: ((system, y, u), {}, [()]),
        lds.initial_belief: ((system,), {}, beliefs),
        lds.predict: ((system, belief, u[0]), {}, beliefs),
        lds.update: ((system, belief, np.array([1.0, np.nan])), {}, beliefs),
        lds.sample: ((key, system), {"num_steps": 9}, [(9, 3), (9, 2)]),
        mdp.backup: ((sparse, rng.normal(size=6)), {}, [(6, 3)]),
        mdp.evaluate: ((dense, policy), {}, [(6,)]),
        mdp.solve: ((sparse,), {}, solution),
        mdp.value_iteration: ((dense,), {}, solution),
        mdp.policy_iteration: (
            (sparse,),
            {"outcome": "worst", "temperature": 0.5},
            [*solution, (6, 3)],
        ),
        mdp.occupancy: ((sparse, policy, rng.dirichlet(np.ones(6))), {}, [(6, 3)]),
        mdp.solve_finite: ((dense,), {"horizon": 4}, [(6,), (6,), (4, 6)]),
        mdp.evaluate_finite: ((sparse, policy), {"horizon": 4}, [(6,), (6,)]),
        mdp.solve_average: ((sparse,), {}, [(6,), (6,), (6,), (), ()]),
        mdp.evaluate_average: ((dense, policy), {}, [(6,), (6,)]),
    }
