"""Arrays as plain NumPy data, with a note of all that .npy cannot say about them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from probjax._saving.format import Unreadable, damaged, entry

# NumPy's format has no name for these, so their bits are stored as unsigned integers.
_EXTENDED = {
    name: np.dtype(getattr(jnp, name))
    for name in (
        "bfloat16",
        "float4_e2m1fn",
        "float8_e3m4",
        "float8_e4m3",
        "float8_e4m3b11fnuz",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "int2",
        "int4",
        "uint2",
        "uint4",
    )
}


def is_storable(value: Any) -> bool:
    """Other subclasses of `ndarray` hold more than their numbers, such as a mask or a unit."""
    plain = type(value) in (float, complex, np.ndarray, np.memmap)
    return plain or isinstance(value, jax.Array | np.generic) or _is_literal(value)


def _is_literal(value: Any) -> bool:
    """JAX's transformations may return a constant as a private subclass with a JAX type."""
    is_numeric = isinstance(value, np.ndarray | int | float | complex)
    return is_numeric and type(value).__module__.startswith("jax") and hasattr(value, "dtype")


def stored(value: Any, place: str) -> tuple[dict[str, Any], np.ndarray]:
    """The note for the manifest, and the data."""
    note: dict[str, Any]
    if isinstance(value, jax.Array):
        _require_values(value, place)
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            if not isinstance(impl := jax.random.key_impl(value), str):
                raise TypeError(f"cannot save {place}: it is a key of a custom generator")
            return {"as": "key", "impl": impl}, np.asarray(jax.random.key_data(value))
        note = {"as": "weak" if jax.typeof(value).weak_type else "jax"}
    elif _is_literal(value):
        note = {"as": "weak" if jax.typeof(value).weak_type else "jax"}
        value = np.asarray(value, value.dtype)
    elif isinstance(value, np.ndarray):
        note = {"as": "numpy"}
    else:
        note = {"as": "numpy_scalar" if isinstance(value, np.generic) else "python"}
    data = np.asarray(value)
    if data.dtype == jax.dtypes.float0:
        return {"as": "float0"}, np.zeros(data.shape, bool)
    if data.dtype.name in _EXTENDED:
        return note | {"dtype": data.dtype.name}, data.view(f"u{data.itemsize}")
    if data.dtype.kind not in "biufcmMSU":
        remedy = "Convert it, by astype(float) or astype(str)"
        raise TypeError(
            f"cannot save {place}: arrays of dtype {data.dtype} are not supported. {remedy}"
        )
    return note, data


def _require_values(array: jax.Array, place: str) -> None:
    if isinstance(array, Tracer):
        raise TypeError(f"cannot save {place}: it is traced. Call save outside jit, vmap and grad")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise ValueError(
            f"cannot save {place}: other processes hold parts of it. Gather it first, with "
            "jax.experimental.multihost_utils.process_allgather(value, tiled=True)"
        )


def restored(note: dict[str, Any], data: np.ndarray, place: str) -> Any:
    if "dtype" in note:
        dtype = _EXTENDED.get(entry(note, "dtype", str))
        if dtype is None or data.dtype != f"u{dtype.itemsize}":
            raise damaged(f"{place} cannot have dtype {note['dtype']!r}")
        data = data.view(dtype)
    match entry(note, "as", str):
        case "numpy":
            return data
        case "numpy_scalar" if not data.ndim:
            return data[()]
        case "python" if not data.ndim:
            return data.item()
        case "float0":
            return np.zeros(data.shape, jax.dtypes.float0)
        case "jax":
            return _on_device(data, place)
        case "weak":
            # No public function makes an array weak, but the primitive does.
            return jax.lax.convert_element_type_p.bind(
                _on_device(data, place), new_dtype=data.dtype, weak_type=True, sharding=None
            )
        case "key":
            return _key(entry(note, "impl", str), _on_device(data, place), place)
        case other:
            raise damaged(f"{place} cannot be read as {other!r}")


def _on_device(data: np.ndarray, place: str) -> jax.Array:
    if jax.dtypes.canonicalize_dtype(data.dtype) != data.dtype:
        raise Unreadable(
            f"{place} is {data.dtype}, which JAX would narrow to 32 bits. Turn 64 bits on with "
            'jax.config.update("jax_enable_x64", True), or load inside `with jax.enable_x64():`'
        )
    try:
        return jax.device_put(data)
    except TypeError:
        raise damaged(f"{place} is {data.dtype}, which no JAX array is") from None


def _key(impl: str, data: jax.Array, place: str) -> jax.Array:
    try:
        return jax.random.wrap_key_data(data, impl=impl)
    except (TypeError, ValueError) as error:
        raise Unreadable(f"this JAX cannot make the {impl!r} key at {place}: {error}") from None
