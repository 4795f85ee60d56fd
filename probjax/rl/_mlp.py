"""The default network."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import count, one_of
from probjax._numerics.linalg import dot
from probjax._numerics.words import draw_words, uniform

Layers = list[tuple[Array, Array]]

# So that a step size moves a linear function about as far as one with 64 hidden units.
_LINEAR_GAIN = 8


@dataclasses.dataclass(frozen=True)
class MLP:
    """A multilayer perceptron on the flattened observation. With no hidden layer it is linear.

    An agent sets `num_outputs` itself, and standardises the inputs. The outputs start at 0.
    `precision="tensorfloat32"` lets a GPU multiply in TF32.

    >>> network = MLP(hidden=(8,), num_outputs=2)
    >>> params = network.init(jax.random.key(0), jnp.ones(3))
    >>> network.apply(params, jnp.ones(3)).tolist()
    [0.0, 0.0]
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: Callable[[Array], Array] = jnp.tanh
    num_outputs: int = 1
    precision: str = "highest"

    def __post_init__(self) -> None:
        widths = (count(1).convert("hidden", width).value for width in np.ravel(self.hidden))
        object.__setattr__(self, "hidden", tuple(widths))
        one_of("highest", "tensorfloat32").convert("precision", self.precision)

    def init(self, key: PRNGKeyArray, observation: Any) -> Layers:
        """The weights and biases of each layer."""
        inputs = flattened(observation)
        *shapes, last = itertools.pairwise((len(inputs), *self.hidden, self.num_outputs))
        sizes = [math.prod(shape) for shape in shapes]
        draws = 2 * uniform(draw_words(key, sum(sizes)), inputs.dtype) - 1
        parts = jnp.split(draws, list(itertools.accumulate(sizes)))
        pairs = zip(parts, shapes, strict=False)
        weights = [math.sqrt(3 / shape[0]) * part.reshape(shape) for part, shape in pairs]
        weights.append(jnp.zeros(last, inputs.dtype))
        return [(matrix, jnp.zeros_like(matrix[0])) for matrix in weights]

    def apply(self, params: Layers, observation: Any) -> Array:
        """The outputs for one observation."""
        x = flattened(observation)
        for index, (weights, biases) in enumerate(params):
            x = dot(self.activation(x) if index else x, weights, self.precision) + biases
        return x if self.hidden else _LINEAR_GAIN * x


def flattened(observation: Any) -> Array:
    """All the entries of a pytree, as a vector of floats."""
    vector = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(observation)])
    return vector.astype(jnp.result_type(vector, float))
