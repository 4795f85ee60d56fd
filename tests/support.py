"""Helpers that tests of several modules use."""

import contextlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import strategies

from probjax._core import hardware

CASES = Path(__file__).parent / "cases"
SHARED = Path(__file__).parents[2] / "shared"

seeds = strategies.integers(0, 2**32 - 1)

# A GPU's paths, also for the small inputs of tests, which it would treat as a CPU does.
EAGER_GPU = hardware.GPU._replace(parallel_steps=2, written_out_entries=0)


def each_case(pattern):
    """Parametrise a test's `case` over the hard cases whose file name matches."""
    paths = sorted(CASES.glob(f"{pattern}.json"))
    assert paths
    cases = [json.loads(path.read_text()) for path in paths]
    return pytest.mark.parametrize("case", cases, ids=[path.stem for path in paths])


def assert_expected(case, **results):
    for name, result in results.items():
        want = case["expect"][name]
        np.testing.assert_allclose(result, want, case["rtol"], case["atol"], err_msg=name)


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name


def assert_close(got, want, tolerance):
    """Leaf by leaf, to `tolerance` times the leaf's largest finite entry."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, float), np.asarray(b, float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def as_numpy(tree):
    """The stored numbers, exactly, in float64. Indices stay as they are."""
    return jax.tree.map(lambda x: np.asarray(x, int if x.dtype.kind == "i" else float), tree)


def random_cov(rng, size, rank=None):
    root = rng.normal(size=(size, size if rank is None else rank))
    return root @ root.T / size + (0.3 * np.eye(size) if rank is None else 0)


def with_gaps(rng, x, share):
    return np.where(rng.random(np.shape(x)) < share, np.nan, x)


def differences(function, step=1e-4):
    """The first and second derivatives at 0 of a function of one number."""
    before, here, after = function(-step), function(0.0), function(step)
    return (after - before) / (2 * step), (after - 2 * here + before) / step**2


def derivatives(function):
    """The same by reverse mode, and forward mode over that."""
    return jax.jit(lambda t: jax.jvp(jax.grad(function), (t,), (1.0,)))(0.0)


def for_cuda(function, *arguments):
    """The program that a GPU would be given."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def assert_fit_for_a_gpu(text):
    assert "callback" not in text
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert [line for line in products if "HIGHEST" not in line] == []


def assert_bounded(plan, truth):
    assert np.abs(np.asarray(plan.values, float) - truth).max() <= plan.error_bound


def moved(tree, direction, t):
    return jax.tree.map(lambda x, d: x + t * d, tree, direction)


@contextlib.contextmanager
def compiler_events():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
