"""Time every kernel and agent through each interface, to find what is slow or grows too fast."""

import argparse
import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.surface_calls import calls

SMALL, LARGE, MEMBERS = 230, 60_000, 8
MIN_TIME = 0.05


def plain(row):
    return functools.partial(row.function, **row.options), row.arguments


def jitted(row):
    return jax.jit(plain(row)[0]), jax.device_put(row.arguments)


def vmapped(row):
    """Over keys that differ, or else over copies of the last argument."""
    function, arguments = plain(row)[0], list(jax.device_put(row.arguments))
    place = 0 if _is_key(arguments[0]) else len(arguments) - 1
    if _is_key(arguments[place]):
        arguments[0] = jax.random.split(arguments[0], MEMBERS)
    else:
        arguments[place] = jax.tree.map(lambda x: jnp.stack([x] * MEMBERS), arguments[place])
    axes = [0 if i == place else None for i in range(len(arguments))]
    return jax.jit(jax.vmap(function, axes)), arguments


def differentiated(row):
    """The squares of the result's first array of floats."""

    def loss(*arguments):
        leaves = jax.tree.leaves(row.function(*arguments, **row.options))
        return next(jnp.sum(x**2) for x in leaves if jnp.issubdtype(x.dtype, jnp.floating))

    slope = jax.grad(loss, int(_is_key(row.arguments[0])), allow_int=True)
    return (jax.jit(slope), jax.device_put(row.arguments)) if row.has_derivative else None


def _is_key(x):
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


# The length, whether the model is small, whether in float64, and the interface.
COLUMNS = {
    "small": (SMALL, True, False, plain),
    "small-jit": (SMALL, True, False, jitted),
    "small-vmap": (SMALL, True, False, vmapped),
    "small-grad": (SMALL, True, False, differentiated),
    "small-float64": (SMALL, True, True, plain),
    "tenth": (LARGE // 10, False, False, plain),
    "large": (LARGE, False, False, plain),
    "jit": (LARGE, False, False, jitted),
    "vmap": (LARGE, False, False, vmapped),
    "grad": (LARGE, False, False, differentiated),
    "float64": (LARGE, False, True, plain),
}


@functools.cache
def _calls(length, is_small, is_double):
    return calls(length, is_small)


def cell(name, length, is_small, is_double, interface):
    with jax.enable_x64(is_double):
        prepared = interface(_calls(length, is_small, is_double)[name])
        if prepared is None:
            return ""
        first, times = _seconds(*prepared), []
        while sum(times) < MIN_TIME or (len(times) < 3 and sum(times) < 1):
            times.append(_seconds(*prepared))
    return f"{np.format_float_positional(min(times) * 1e3, 3, False, False, '-')} ({first:.1f})"


def _seconds(function, arguments):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.surface", description=__doc__)
    parser.add_argument("starts", nargs="*", default=[""], help="only names that start so")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    options = parser.parse_args()
    # A short run need not converge.
    warnings.simplefilter("ignore")
    print(f"Milliseconds, with the first call's seconds. `vmap` has {MEMBERS} members.\n")
    print(f"| function | {' | '.join(options.columns)} |\n|---{'|---' * len(options.columns)}|")
    for name in _calls(SMALL, True, False):
        if name.startswith(tuple(options.starts)):
            jax.clear_caches()
            cells = [cell(name, *COLUMNS[column]) for column in options.columns]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
