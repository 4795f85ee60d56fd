"""From the ways in which users give a network to one that an agent can train."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import Argument
from probjax._core.parted import Parted, is_array
from probjax._core.pytree import STATIC, Pytree
from probjax.rl._mlp import MLP, flattened
from probjax.rl._networks import Network, in_floats
from probjax.rl._scales import Moments
from probjax.rl._simulator import Simulator


class Blueprint(Pytree):
    """A network as it was given: an `MLP`, `init` with `apply`, or a module."""

    module: Parted | None
    init: Any = dataclasses.field(metadata=STATIC)
    apply: Any = dataclasses.field(metadata=STATIC)

    def build(
        self, name: str, key: PRNGKeyArray, simulator: Simulator, num_outputs: int, dtype: Any
    ) -> Network:
        like, size = simulator.observation_like, simulator.num_observations
        example = in_floats(jax.tree.map(jnp.zeros_like, like), size, dtype)
        apply, moments = self.apply, None
        if isinstance(apply, MLP):
            apply = dataclasses.replace(apply, num_outputs=num_outputs)
            whole, zeros = apply.init(key, example), jnp.zeros_like(flattened(example))
            moments = Moments(zeros, zeros) if size is None else None
        else:
            whole = self.init(key, example) if self.module is None else self.module.whole()
            outputs = jax.eval_shape(lambda: apply(whole, example))
            if getattr(outputs, "size", None) != num_outputs:
                seen = jax.tree.map(lambda leaf: leaf.shape, outputs)
                raise ValueError(f"{name} returns shape {seen}, but must return ({num_outputs},)")
        learned = _learned(whole)
        params = jax.tree.map(lambda x, own: jnp.asarray(x, dtype) if own else None, whole, learned)
        rest = jax.tree.map(lambda x, own: None if own else x, whole, learned)
        fixed = Parted.of(rest, is_array)
        if not jax.tree.leaves(params):
            raise ValueError(f"{name} has no floating-point array to learn")
        leaves, structure = jax.tree.flatten(like)
        layout = structure, tuple(leaf.shape for leaf in leaves)
        rank = jax.tree.leaves(params)[0].ndim
        return Network(params, fixed, moments, apply, layout, size, num_outputs, rank)


def _learned(whole: Any) -> Any:
    """A flag for each leaf. Of Flax's collections, only "params" is learned."""
    is_flax = isinstance(whole, Mapping) and isinstance(whole.get("params"), Mapping)

    def flag(path: tuple, leaf: Any) -> bool:
        is_float = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return is_float and (not is_flax or path[0].key == "params")

    return jax.tree.map_with_path(flag, whole)


def _call(module: Callable[[Any], Array], observation: Any) -> Array:
    return module(observation)


def _convert_network(name: str, network: Any) -> Blueprint:
    if isinstance(network, MLP):
        return Blueprint(None, None, network)
    if hasattr(network, "init") and hasattr(network, "apply"):
        return Blueprint(None, network.init, network.apply)
    if isinstance(network, tuple | list) and len(network) == 2 and all(map(callable, network)):
        return Blueprint(None, *network)
    if callable(network) and any(map(is_array, jax.tree.leaves(network))):
        return Blueprint(Parted.of(network, is_array), None, _call)
    raise TypeError(
        f"{name} must be an rl.MLP, an (init, apply) pair, or a callable pytree such as an "
        f"equinox module, not {network!r}"
    )


NETWORK = Argument(_convert_network)
