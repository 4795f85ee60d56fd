import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

from probjax._numerics import compensated, roots, scan
from probjax._numerics.fixed_point import fixed_point, solve_contraction
from probjax._numerics.mixing import mix
from tests.support import assert_close, random_cov, seeds

LENGTHS = [1, 100, 2048, 4099]


@pytest.mark.parametrize("length", LENGTHS)
def test_blocked_scans_equal_a_running_sum(length):
    x = jnp.arange(length) % 7

    def step(total, x):
        return total + x, total + x

    def block(total, xs, count):
        return scan.scan_some(step, total, xs, count)

    np.testing.assert_array_equal(scan.scan(step, 0, x), np.cumsum(x))
    total, sums = scan.scan_blocks(block, jnp.int32(0), x, scan.block_length(length, 4))
    np.testing.assert_array_equal(sums, np.cumsum(x))
    assert total == x.sum()


@pytest.mark.parametrize("length", [*LENGTHS, 64, 65, 1025])
def test_chunks_visit_each_row_once(length):
    x = jnp.arange(length, dtype=float)
    assert scan.sum_chunks(lambda x, is_new: (x * is_new).sum(), x, 70) == np.arange(length).sum()
    np.testing.assert_array_equal(scan.map_chunks(lambda x: 2 * x, x, 70), 2 * x)


@given(seeds)
def test_a_root_reproduces_a_singular_covariance_in_any_units(seed):
    rng = np.random.default_rng(seed)
    cov, units = random_cov(rng, 6, rank=rng.integers(7)), 10.0 ** rng.integers(-12, 12, 6)
    root = np.asarray(roots.psd_root(jnp.asarray(cov * np.outer(units, units))), float) / units
    assert_close(root.T @ root, cov, 1e-5)


@pytest.mark.parametrize(("size", "hot"), [(5, True), (5, False), (21, True)])
def test_triangular_root_equals_cholesky(size, hot):
    tall = np.random.default_rng(0).normal(size=(2 * size, size))
    got = jax.jit(lambda x: roots.triangular_root(x, hot=hot))(tall)
    assert_close(got, np.linalg.cholesky(tall.T @ tall).T, 1e-5)


def test_a_compiled_dot_product_keeps_twice_the_precision():
    a, b = np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32)

    @jax.jit
    def dot(a, b):
        return compensated.accurate_reduce(
            *compensated.accurate_sum(compensated.exact_products(a, b))
        )

    exact = sum(Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a, b, strict=True))
    assert abs(sum(Fraction(float(x)) for x in dot(a, b)) - exact) < 1e-10


def test_mix_is_accurate_down_to_underflow():
    gaps = np.append(np.linspace(0, 85, 2000, dtype=np.float32), [200, 1e30, np.inf])
    probs, _ = jax.jit(mix)(jnp.ones(2), jnp.stack([0 * jnp.ones(len(gaps)), -gaps]))
    want = np.exp(-gaps) / (1 + np.exp(-gaps))
    np.testing.assert_allclose(probs[1], want, rtol=5e-6, atol=1e-44)


def test_fixed_point_has_first_and_second_derivatives():
    def square_root(a):
        def solve(jacobian, b, *_):
            return solve_contraction(jacobian, b, 1000)

        return fixed_point(lambda x, a: x + (a - x * x) / 4, solve, jnp.sqrt(2.0), a)

    assert jax.grad(square_root)(2.0) == pytest.approx(0.5 / math.sqrt(2), rel=1e-5)
    assert jax.hessian(square_root)(2.0) == pytest.approx(-0.25 / 2**1.5, rel=1e-5)
