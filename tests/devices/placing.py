"""Meshes of four devices, and what a compiled program sends between them."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.support import assert_close

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
_COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("


def mesh_of(kind, shape=(4,), names=("data",)):
    return jax.make_mesh(
        shape, names, (kind,) * len(shape), devices=jax.devices()[: math.prod(shape)]
    )


def split(tree, mesh, axes="data"):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(axes)))


def largest_message(compiled):
    """The most entries in an array that passes between devices."""
    types = " ".join(re.findall(_COLLECTIVE, compiled.as_text()))
    shapes = re.findall(r"\[([\d,]*)\]", types)
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)


def assert_as_on_one_device(function, arrays, mesh, *, message, tolerance=2e-6, axes="data"):
    """With `arrays` split, the result is the same, and no message has more entries than given."""
    parts = split(arrays, mesh, axes)
    compiled = jax.jit(function).lower(*parts).compile()
    assert largest_message(compiled) <= message
    result = compiled(*parts)
    assert_close(result, jax.jit(function)(*arrays), tolerance)
    return result


def rows_per_device(array):
    return {len(shard.data) for shard in array.addressable_shards}


def floats(array):
    return np.asarray(array, np.float32)
