"""What every public kernel promises. A new kernel joins by adding a row to `tests/calls.py`."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax._core import hardware
from tests.calls import (
    DETERMINED,
    MODULES,
    NO_DERIVATIVE,
    NOT_KERNELS,
    ONLY_INTEGERS,
    RETRACED,
    calls,
)
from tests.calls_learning import DIFFERENTIABLE_RUNS, runs
from tests.support import EAGER_GPU, assert_close, assert_fit_for_a_gpu, compiler_events, for_cuda


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def answer(result):
    """The floats of a result, less those that describe how it was computed."""
    working = {"history", "error_bound", "root", "remainder", "effective_sample_size"}
    working |= {"standard_error", "standard_errors", "log_likelihood_error", "gap_error"}
    leaves = jax.tree.leaves_with_path(result)
    return [
        x
        for path, x in leaves
        if is_float(x) and not working & {getattr(p, "name", 0) for p in path}
    ]


def nudged(arguments, t):
    """A smooth family of valid arguments, in which every float moves."""

    def nudge(leaf):
        if not is_float(leaf):
            return leaf
        if leaf.ndim and np.all(leaf >= 0) and np.allclose(np.sum(leaf, -1), 1):
            return leaf * (1 + t * (leaf - np.sum(leaf**2, -1, keepdims=True)))
        return jnp.where(np.isnan(leaf), np.nan, np.nan_to_num(leaf) * (1 - t))

    with jax.ensure_compile_time_eval():
        return jax.tree.map(nudge, arguments)


def each_kernel(but=()):
    kernels = [kernel for kernel in calls() if kernel not in but]
    return pytest.mark.parametrize(
        "kernel", kernels, ids=lambda f: f"{f.__module__.split('.')[1]}.{f.__name__}"
    )


def test_every_public_function_is_covered():
    public = {getattr(module, name) for module in MODULES for name in module.__all__}
    assert set(filter(inspect.isfunction, public)) == set(calls()) | set(runs()) | NOT_KERNELS


@each_kernel()
def test_plain_jitted_and_vmapped_calls_agree(kernel):
    arguments, options, shapes = calls()[kernel]
    other = nudged(arguments, 0.1)

    def call(arguments):
        return kernel(*arguments, **options)

    def kept(result):
        return (
            jax.tree.leaves(result)
            if kernel in ONLY_INTEGERS
            else answer(DETERMINED.get(kernel, lambda x: x)(result))
        )

    result = call(arguments)
    leaves = jax.tree.leaves(result)
    chex.assert_shape(leaves, shapes)
    chex.assert_type([x for x in leaves if is_float(x)], jnp.float32)
    assert {x.dtype.name for x in leaves} <= {"float32", "int32", "bool"}
    chex.assert_tree_all_finite(result)

    with compiler_events() as events:
        other_result = call(other)
    assert all(kernel in RETRACED and "trace" in event for event in events)

    assert_close(kept(jax.jit(call)(arguments)), kept(result), 1e-5)
    batch = jax.vmap(call)(jax.tree.map(lambda *xs: jnp.stack(xs), arguments, other))
    chex.assert_tree_shape_prefix(batch, (2,))
    for i, single in enumerate([result, other_result]):
        assert_close([x[i] for x in kept(batch)], kept(single), 1e-3)


@each_kernel(but=NO_DERIVATIVE)
def test_derivatives_match_differences_in_float64(kernel):
    def score(t):
        arguments, options, _ = table[kernel]
        result = kernel(*nudged(arguments, t), **options)
        parts = answer(DETERMINED.get(kernel, lambda result: result)(result))
        chex.assert_type(parts, jnp.result_type(float))
        return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in parts)

    with jax.enable_x64():
        table = calls()
        numeric = float(score(1e-4) - score(-1e-4)) / 2e-4
        forward = float(jax.jvp(score, (0.0,), (1.0,))[1])
    np.testing.assert_allclose(forward, numeric, rtol=1e-4)

    # Random draws differ between precisions, so there reverse mode is held to forward mode.
    table = calls()
    is_random = "key" in inspect.signature(kernel).parameters
    want = jax.jvp(score, (0.0,), (1.0,))[1] if is_random else numeric
    np.testing.assert_allclose(jax.grad(score)(0.0), want, rtol=2e-3)


def assert_lowers_for_a_gpu(call, arguments, has_derivative=True):
    """Plain, vmapped and differentiated, on the paths that large inputs take there."""

    def score(t):
        return sum(x.sum() for x in answer(call(nudged(arguments, t))))

    def every_way(arguments, batch):
        slope = jax.grad(score)(0.0) if has_derivative else None
        return call(arguments), jax.vmap(call)(batch), slope

    batch = jax.tree.map(lambda x: jnp.stack([x, x]), arguments)
    with hardware.assuming(EAGER_GPU):
        assert_fit_for_a_gpu(for_cuda(every_way, arguments, batch))


@each_kernel()
def test_a_gpu_gets_no_callback_and_no_product_in_tf32(kernel):
    arguments, options, _ = calls()[kernel]
    assert_lowers_for_a_gpu(
        lambda arguments: kernel(*arguments, **options), arguments, kernel not in NO_DERIVATIVE
    )


@pytest.mark.parametrize("kernel", runs(), ids=lambda f: f.__name__)
def test_nor_does_it_from_agents_and_environments(kernel):
    call, arguments = runs()[kernel]
    assert_lowers_for_a_gpu(call, arguments, kernel in DIFFERENTIABLE_RUNS)
