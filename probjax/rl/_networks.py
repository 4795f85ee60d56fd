"""Networks as an agent holds them, with the running scales around them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core import checks
from probjax._core.arguments import AS_GIVEN, Argument, Arguments
from probjax._core.arrays import as_array, as_indices
from probjax._core.kernel import kernel
from probjax._core.parted import Parted
from probjax._core.pytree import STATIC, Pytree
from probjax.rl._mlp import MLP, flattened
from probjax.rl._scales import Moments
from probjax.rl._simulator import Simulator


class Network(Pytree):
    """A function of one observation.

    Attributes:
        params: what is learned. Where a user's parameters hold something else, this has None.
        fixed: those other leaves.
        moments: of the inputs, if they are standardised.
    """

    params: Any
    fixed: Parted
    moments: Moments | None
    apply: MLP | Callable[[Any, Any], Array] = dataclasses.field(metadata=STATIC)
    # The structure and shapes of an observation, and their number if they are indices.
    layout: tuple[Any, tuple] = dataclasses.field(metadata=STATIC)
    num_observations: int | None = dataclasses.field(metadata=STATIC)
    num_outputs: int = dataclasses.field(metadata=STATIC)
    # Of the first array of parameters, by which a batch of networks is known.
    rank: int = dataclasses.field(metadata=STATIC)

    def require_single(self, name: str) -> None:
        first = jax.tree.leaves(self.params)[0]
        if batch := first.shape[: first.ndim - self.rank]:
            raise ValueError(
                f"{name} holds a batch of shape {batch}: vmap over it, or pick one by jax.tree.map"
            )

    def require_fit(self, name: str, simulator: Simulator, num_outputs: int) -> None:
        """Refuse a network that was learned for other observations or actions."""
        self.require_single(name)
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(simulator.observation_like))
        learned = self.layout[1], self.num_observations, self.num_outputs
        if learned != (wanted := (shapes, simulator.num_observations, num_outputs)):
            raise ValueError(
                f"{name} was learned for (observation shapes, num_observations, outputs) = "
                f"{learned}, but env needs {wanted}"
            )

    def whole(self) -> Any:
        """The trained module, or the parameters for `apply`."""
        return jax.tree.map(
            lambda learned, other: other if learned is None else learned,
            self.params,
            self.fixed.whole(),
            is_leaf=lambda leaf: leaf is None,
        )

    def inputs(self, observation: Any) -> Any:
        """What `outputs` takes. It changes only with the moments."""
        if self.moments is None:
            return observation
        return self.moments.standardized(flattened(observation).astype(self.moments.mean.dtype))

    def outputs(self, inputs: Any) -> Array:
        dtype = jnp.result_type(float, *jax.tree.leaves(self.params))
        apply = self.apply.apply if isinstance(self.apply, MLP) else self.apply
        return jnp.ravel(apply(self.whole(), in_floats(inputs, self.num_observations, dtype)))

    def with_moments(self, new: Moments | None) -> Self:
        """The same function, on inputs that are standardised afresh.

        If the function moved with the moments, a policy that narrows the range of what it sees
        would raise its own gain without end.
        """
        if (old := self.moments) is None or new is None:
            return self
        (weights, biases), *later = self.params
        biases += (old.standardized(new.mean)[:, None] * weights).sum(0)
        weights *= jnp.where(old.variance > 0, jnp.sqrt(new.variance) * old.precision, 1)[:, None]
        return self.replace(moments=new, params=[(weights, biases), *later])


def is_finite(tree: Any) -> Array:
    return jnp.isfinite(flattened(tree).sum())


def in_floats(observation: Any, num_observations: int | None, dtype: Any) -> Any:
    if num_observations is not None:
        return jax.nn.one_hot(observation, num_observations, dtype=dtype)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), observation)


def _convert_observation(name: str, observation: Any) -> Any:
    def is_numbers(part: Any) -> bool:
        return isinstance(part, list) or hasattr(part, "__array__")

    return jax.tree.map(lambda part: as_array(name, part), observation, is_leaf=is_numbers)


def _check_observation(name: str, observation: Any, arguments: Arguments) -> Any:
    network = arguments["self"].network
    network.require_single(type(arguments["self"]).__name__)
    structure, shapes = network.layout
    leaves = jax.tree.leaves(observation)
    if structure.num_leaves == 1 < len(leaves):
        leaves = [jnp.asarray(observation)]
    if len(leaves) != len(shapes):
        raise ValueError(f"{name} must have the structure of env's, {structure}")
    pairs = zip(leaves, shapes, strict=True)
    leaves = [checks.with_shape(name, leaf, "as from env", shape) for leaf, shape in pairs]
    if network.num_observations is not None:
        leaves = [as_indices(name, leaves[0])]
        checks.require_indices(name, leaves[0], 0, network.num_observations)
    for leaf in leaves:
        checks.require_finite(name, leaf)
    return structure.unflatten(leaves)


OBSERVATION = Argument(_convert_observation, _check_observation)


class ValueFunction(Pytree):
    """offset + scale * network(observation): a state's value, or that of each action."""

    network: Network
    offset: Array
    scale: Array

    @kernel(self=AS_GIVEN, observation=OBSERVATION)
    def __call__(self, observation: Any) -> Array:
        values = self.at(observation)
        return values[0] if len(values) == 1 else values

    def at(self, observation: Any) -> Array:
        """The values as a vector, unchecked."""
        return self.offset + self.scale * self.network.outputs(self.network.inputs(observation))
