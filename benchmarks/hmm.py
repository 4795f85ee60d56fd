"""HMM smoothing, Viterbi and Baum-Welch, from observations to results."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

EM_ITERS = 10


def problem(size, num_steps, emission, seed=0):
    """A sticky chain with 20 symbols, or with overlapping Gaussians in two dimensions."""
    rng = np.random.default_rng(seed)
    transition = 0.8 * np.eye(size) + 0.2 * rng.dirichlet(np.ones(size), size)
    if emission == "categorical":
        source = pj.hmm.Categorical(rng.dirichlet(np.ones(20), size))
    else:
        roots = rng.normal(size=(size, 2, 2))
        source = pj.hmm.Gaussian(2 * rng.normal(size=(size, 2)), roots @ roots.mT / 2 + np.eye(2))
    model = pj.hmm.HMM(np.full(size, 1 / size), transition, source)
    return model, pj.hmm.sample(jax.random.key(seed), model, num_steps)[1]


def hmmlearn_model(model, y):
    """The peer, a function that restores its parameters, and the data in its form."""
    from hmmlearn import hmm

    options = {"implementation": "scaling", "n_iter": EM_ITERS, "tol": -np.inf, "init_params": ""}
    if isinstance(model.emission, pj.hmm.Categorical):
        peer, names = hmm.CategoricalHMM(len(model.initial), **options), ["emissionprob_"]
    else:
        peer = hmm.GaussianHMM(len(model.initial), "full", covars_prior=0, **options)
        names = ["means_", "covars_"]

    def reset():
        for name, leaf in zip(
            ["startprob_", "transmat_", *names], jax.tree.leaves(model), strict=True
        ):
            value = np.array(leaf, float)
            is_probs = name not in ("means_", "covars_")
            setattr(peer, name, value / value.sum(-1, keepdims=True) if is_probs else value)

    reset()
    return peer, reset, np.array(y, int if y.dtype.kind == "i" else float).reshape(len(y), -1)


def log_densities(emission, y):
    if isinstance(emission, pj.hmm.Categorical):
        return jnp.log(emission.probs).T[y]
    score = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (None, 0, 0), 1)
    return score(y, emission.means, emission.covs)


def dynamax_run(name, model, y, answer, transform=lambda f: f):
    from dynamax import hidden_markov_model

    def run(model, y):
        logs = log_densities(model.emission, y)
        return answer(getattr(hidden_markov_model, name)(model.initial, model.transition, logs))

    compiled = jax.jit(transform(run))
    return lambda: compiled(model, y)


def smoother(size, num_steps, emission, target, num_series=None):
    model, y = problem(size, num_steps * (num_series or 1), emission)
    batch = y.reshape(num_series, num_steps, *y.shape[1:]) if num_series else y

    def batched(function):
        return jax.jit(jax.vmap(function, (None, 0))) if num_series else function

    def hmmlearn():
        peer, _, rows = hmmlearn_model(model, y)
        lengths = [num_steps] * (num_series or 1)
        return Run(lambda: peer.score_samples(rows, lengths), lambda result: result[1])

    def dynamax():
        def answer(result):
            return result.smoothed_probs, result.marginal_loglik

        call = dynamax_run("hmm_smoother", model, batch, answer, batched)
        return Run(call, lambda result: result[0].reshape(-1, size))

    peers = {"hmmlearn": hmmlearn, "dynamax": dynamax}
    return Workload(
        batched(pj.hmm.smooth), (model, batch), lambda r: r.probs.reshape(-1, size), peers, target
    )


def viterbi(size, num_steps, emission, target):
    model, y = problem(size, num_steps, emission)

    def score(path):
        """Paths may differ where two are tied to rounding."""
        logs = log_densities(model.emission, y)[np.arange(num_steps), path]
        return logs.sum() + jnp.log(model.transition[path[:-1], path[1:]]).sum()

    def hmmlearn():
        peer, _, rows = hmmlearn_model(model, y)
        return Run(lambda: peer.decode(rows), lambda result: score(result[1]))

    def dynamax():
        return Run(dynamax_run("hmm_posterior_mode", model, y, lambda path: path), score)

    peers = {"hmmlearn": hmmlearn, "dynamax": dynamax}
    return Workload(pj.hmm.viterbi, (model, y), score, peers, target)


def gradient(size, num_steps, emission):
    model, y = problem(size, num_steps, emission)

    def answer(slopes):
        return jax.tree.leaves(slopes.emission)[0]

    def dynamax():
        return Run(
            dynamax_run("hmm_filter", model, y, lambda r: r.marginal_loglik, jax.grad), answer
        )

    function = jax.jit(jax.grad(pj.hmm.log_likelihood))
    return Workload(function, (model, y), answer, {"dynamax": dynamax}, 2, tolerance=5e-3)


def posterior_gradient(job, size, num_steps):
    """Of a loss on the probabilities of the "filter" or the "smoother"."""
    model, y = problem(size, num_steps, "gaussian")
    verb, done = ("filter", "filtered") if job == "filter" else ("smooth", "smoothed")

    def loss(probs):
        return (probs**2).sum()

    def answer(slopes):
        return slopes.emission.means

    def dynamax():
        def of_result(result):
            return loss(getattr(result, f"{done}_probs"))

        return Run(dynamax_run(f"hmm_{job}", model, y, of_result, jax.grad), answer)

    function = jax.jit(jax.grad(lambda model, y: loss(getattr(pj.hmm, verb)(model, y).probs)))
    return Workload(function, (model, y), answer, {"dynamax": dynamax}, 2, tolerance=5e-3)


def baum_welch(size, lengths, emission):
    _, y = problem(size, sum(lengths), emission)
    start, _ = problem(size, 1, emission, seed=1)
    batch, sizes = pj.pad(np.split(np.asarray(y), np.cumsum(lengths)[:-1]))
    is_ragged = len(set(lengths)) > 1

    def hmmlearn():
        peer, reset, rows = hmmlearn_model(start, y)
        return Run(lambda: peer.fit(rows, lengths), lambda peer: peer.transmat_, reset)

    def dynamax():
        from dynamax.hidden_markov_model import CategoricalHMM, GaussianHMM

        chain = {"initial_probs": start.initial, "transition_matrix": start.transition}
        if emission == "categorical":
            peer = CategoricalHMM(size, 1, 20)
            chain["emission_probs"] = start.emission.probs[:, None]
        else:
            peer = GaussianHMM(size, 2)
            chain["emission_means"], chain["emission_covariances"] = jax.tree.leaves(start.emission)
        params, free = peer.initialize(**chain)
        run = jax.jit(lambda p, y: peer.fit_em(p, free, y, num_iters=EM_ITERS, verbose=False)[0])
        rows = batch.reshape(*batch.shape[:2], -1)
        return Run(lambda: run(params, rows), lambda result: result.transitions.transition_matrix)

    def function(start, batch, sizes):
        return pj.hmm.em(start, batch, lengths=sizes, max_iters=EM_ITERS, tol=0)

    # dynamax takes only sequences of one length, and its priors move the answer a little.
    peers = {"hmmlearn": hmmlearn} | ({} if is_ragged else {"dynamax": dynamax})
    arguments = start, batch, sizes if is_ragged else None
    return Workload(function, arguments, lambda r: r.model.transition, peers, 5, tolerance=3e-2)


SIZES = [(4, 100_000), (16, 100_000), (256, 10_000)]
EMISSIONS = ["categorical", "gaussian"]
SPREAD = [10_000] + [int(n) for n in np.random.default_rng(0).integers(10, 400, 199)]

WORKLOADS = (
    {
        f"HMM {name}, K={size}, {emission}, {steps:,} steps": partial(
            job, size, steps, emission, target
        )
        for name, job, targets in [
            ("smoother", smoother, (2, 3, 5, 5)),
            ("Viterbi", viterbi, (2, 2, 3, 5)),
        ]
        for (size, steps), target in zip([*SIZES, (4, 300)], targets, strict=True)
        for emission in EMISSIONS
    }
    | {
        "HMM smoother, K=4, gaussian, vmap over 1,000 series of 300 steps": partial(
            smoother, 4, 300, "gaussian", 2, num_series=1000
        ),
        "HMM gradient, K=4, gaussian, 100,000 steps": partial(gradient, 4, 100_000, "gaussian"),
        "HMM gradient, K=16, categorical, 100,000 steps": partial(
            gradient, 16, 100_000, "categorical"
        ),
    }
    | {
        f"HMM gradient of the {job}, K={size}, {steps:,} steps": partial(
            posterior_gradient, job, size, steps
        )
        for job in ("filter", "smoother")
        for size, steps in [(7, 20_000), (40, 3000)]
    }
    | {
        f"HMM EM, K={size}, {emission}, {text}": partial(baum_welch, size, lengths, emission)
        for size, emission, lengths, text in [
            (4, "categorical", [100_000], "100,000 steps"),
            (4, "gaussian", [100_000], "100,000 steps"),
            (16, "gaussian", [100_000], "100,000 steps"),
            (4, "gaussian", [250] * 200, "200 series of 250 steps"),
            (4, "gaussian", SPREAD, f"200 series of 10 to 10,000 steps, {sum(SPREAD):,} in all"),
        ]
    }
)
