"""Base classes of models and results."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from probjax._core.arrays import as_floats, is_traced

# The metadata of a field that is compiled in, such as a size. Its value must be hashable.
STATIC = {"static": True}


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Pytree:
    """Subclasses are frozen dataclasses whose fields are the children of a JAX pytree."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # pyright: ignore
        fixed = [field.name for field in fields if field.metadata.get("static")]
        names = [field.name for field in fields if field.name not in fixed]
        keys = [jax.tree_util.GetAttrKey(name) for name in names]

        def flatten(tree: Pytree) -> tuple[list[Any], tuple]:
            settings = tuple([getattr(tree, name) for name in fixed])
            return [getattr(tree, name) for name in names], settings

        def flatten_with_keys(tree: Pytree) -> tuple[Any, tuple]:
            children, settings = flatten(tree)
            return zip(keys, children, strict=True), settings

        def unflatten(settings: tuple, children: Any) -> Any:
            # JAX rebuilds trees around arbitrary objects, so __init__ must not see them.
            tree = object.__new__(cls)
            tree.__dict__.update(zip(names, children, strict=True))
            if fixed:
                tree.__dict__.update(zip(fixed, settings, strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def required_fields(cls) -> list[str]:
        fields = dataclasses.fields(cls)  # pyright: ignore
        return [field.name for field in fields if field.default is dataclasses.MISSING]

    def replace(self, **changes: Any) -> Self:
        """A copy with the named fields changed."""
        return dataclasses.replace(self, **changes)  # pyright: ignore

    def __repr__(self) -> str:
        fields = (
            f"{name}={_brief(value)}" for name, value in vars(self).items() if value is not None
        )
        return f"{type(self).__name__}({', '.join(fields)})"


class Additive(Pytree):
    """Sufficient statistics, which add up leaf by leaf with `+` or the built-in `sum`."""

    def __add__(self, other: Self) -> Self:
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, zero: int) -> Self:
        return jax.tree.map(lambda leaf: zero + leaf, self)


class Model(Pytree):
    """A pytree that users build: lists, NumPy and pandas values become JAX arrays.

    Fields hold floats unless their metadata names another `convert`. Shapes and values are
    checked when a kernel takes the model, so that stacks of models and gradients can be built.
    """

    def __post_init__(self) -> None:
        if self._names_axes():
            return
        for field in dataclasses.fields(self):  # pyright: ignore
            if field.metadata.get("static"):
                continue
            value = getattr(self, field.name)
            numeric = isinstance(value, int | float | list | tuple) or hasattr(value, "__array__")
            if callable(value):
                # A bare function is no JAX type. A callable pytree of arrays is one already.
                if any(map(callable, jax.tree.leaves(value))):
                    object.__setattr__(self, field.name, jax.tree_util.Partial(value))
            elif numeric and not isinstance(value, bool):
                array = field.metadata.get("convert", as_floats)(field.name, value)
                if not isinstance(array, jax.Array):
                    # A model built from constants inside `jit` stays concrete, and checkable.
                    with jax.ensure_compile_time_eval():
                        array = jnp.array(array)
                object.__setattr__(self, field.name, array)

    def _names_axes(self) -> bool:
        """Whether this is an `in_axes` for `vmap`, such as MDP(None, 0, None)."""
        only_axes = all(type(leaf) is int for leaf in jax.tree.leaves(self))
        return only_axes and any(getattr(self, name) is None for name in self.required_fields())


def _brief(value: Any) -> str:
    if not isinstance(value, jax.Array | np.ndarray):
        return repr(value)
    if value.size > 4 or is_traced(value):
        return f"{value.dtype}{list(value.shape)}"
    text = np.array2string(np.asarray(value), precision=4, separator=", ")
    return " ".join(text.split())
