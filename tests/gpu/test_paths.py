"""Which path a platform takes, and that a GPU's layouts give a CPU's results."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import gmm, hmm, lds, mdp, pomdp, problems, rl
from probjax._core import hardware
from probjax._core.batching import batch_size
from probjax._numerics import methods
from probjax.envs import CartPole
from tests.models import points_near, random_gmm, random_hmm, random_lds, random_mdp
from tests.support import EAGER_GPU, assert_close, for_cuda, with_gaps

RNG = np.random.default_rng(0)
KERNELS = {
    "kalman": functools.partial(lds.log_likelihood, random_lds(RNG, 2, 2)),
    "hmm": functools.partial(hmm.log_likelihood, random_hmm(RNG, 2)),
    "viterbi": functools.partial(hmm.viterbi, random_hmm(RNG, 2)),
}


def on_both(function, tuning=EAGER_GPU):
    with hardware.assuming(tuning):
        got = function()
    with hardware.assuming(hardware.CPU):
        return got, function()


@pytest.mark.parametrize("name", KERNELS)
def test_only_long_series_on_a_gpu_are_parallel_unless_the_method_says_otherwise(name):
    def is_parallel(platform, shape, **options):
        function = functools.partial(KERNELS[name], **options)
        traced = jax.jit(jax.vmap(function) if len(shape) > 1 else function)
        traced = traced.trace(jax.ShapeDtypeStruct((*shape, 2), np.float32))
        text = traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
        return "parallel_in_time" in text

    with hardware.assuming(None):
        assert is_parallel("cuda", (1000,))
        assert is_parallel("cuda", (4, 1000))
        assert not is_parallel("cuda", (20,))
        assert not is_parallel("cuda", (5000, 1000))
        assert not is_parallel("cuda", (1000,), method="sequential")
        assert not is_parallel("cpu", (1000,))
        assert is_parallel("cpu", (20,), method="parallel")
    with pytest.raises(ValueError, match="method must be one of"):
        KERNELS[name](np.ones((3, 2)), method="fast")


@pytest.mark.old_jax
def test_derivatives_choose_their_path_by_the_size_of_the_batch():
    def slope(x):
        def doubled_in_parallel(x):
            job = methods.Job(methods.AUTO, length=100, width=2)
            return methods.derive_by_method(
                job, lambda n: (x * (2 if n else 1), jnp.array(True)), x
            )

        return jax.grad(doubled_in_parallel)(x)

    assert (jax.vmap(jax.vmap(batch_size))(np.ones((3, 5))) == 15).all()
    with hardware.assuming(hardware.GPU):
        assert slope(1.0) == 2
        assert (jax.vmap(slope)(np.ones(100)) == 2).all()
        assert (jax.vmap(jax.vmap(slope))(np.ones((11, 10))) == 1).all()


@pytest.mark.old_jax
def test_a_lazy_path_runs_with_and_without_jit_and_has_a_derivative():
    def unrolled(x):
        return hardware.tuned_lazily(lambda tuning, x: tuning.unroll * x, x, x)

    one, want = jnp.ones(()), hardware.tuned(lambda tuning: tuning.unroll, jnp.float32)
    assert unrolled(one) == jax.jit(unrolled)(one) == jax.jvp(unrolled, (one,), (one,))[1] == want


@pytest.mark.parametrize(("covariance", "gaps"), [("full", 0), ("spherical", 0), ("diag", 0.1)])
def test_mixtures(covariance, gaps):
    rng = np.random.default_rng(0)
    model = random_gmm(rng, 12, 5, covariance)
    x = with_gaps(rng, points_near(rng, model, 50_001)[1], gaps)
    few = EAGER_GPU._replace(group_entries=2**21)
    assert_close(*on_both(lambda: (gmm.e_step(model, x), gmm.log_prob(model, x)), few), 1e-5)


def test_a_large_mixture_holds_no_array_of_points_by_components():
    model = gmm.GMM(np.full(1024, 1 / 1024), np.zeros((1024, 128)), np.ones(1024))
    x = jax.ShapeDtypeStruct((10**6, 128), np.float32)
    shapes = set(re.findall(r"tensor<((?:\d+x)+)f32>", for_cuda(gmm.e_step, model, x)))
    assert max(np.prod([int(n) for n in s.split("x")[:-1]]) for s in shapes) < 10**6 * 1024 / 3


@pytest.mark.parametrize(("module", "build"), [(hmm, random_hmm), (lds, random_lds)])
def test_joined_windows(module, build):
    rng = np.random.default_rng(0)
    model, lengths = build(rng, 2), rng.integers(0, 300, 40)
    y, weights = with_gaps(rng, rng.normal(size=(40, 300, 2)), 0.1), rng.integers(0, 3, 40)
    options = {"lengths": lengths, "weights": weights, "method": "sequential"}
    few = EAGER_GPU._replace(window_steps=8000)
    assert_close(*on_both(lambda: module.e_step(model, y, **options), few), 2e-5)


def test_backups_and_rollouts():
    model, key = random_mdp(np.random.default_rng(0), 40, 3, width=4), jax.random.key(0)

    def results():
        steps = rl.rollout(key, CartPole(), lambda key, x: (x[2] > 0).astype(int), 10)
        return mdp.backup(model, np.arange(40)), steps

    assert_close(*on_both(results), 1e-6)


def test_a_pomdp_is_solved_in_wide_blocks():
    with hardware.assuming(EAGER_GPU._replace(alphas=192, beliefs=96)):
        plan = pomdp.solve(jax.random.key(0), problems.tiger())
    assert plan.lower_bound == pytest.approx(19.3714, abs=1e-3)
