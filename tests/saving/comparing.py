import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj


def bits(leaf):
    """All that tells one leaf from another."""
    if callable(leaf):
        return leaf
    if not isinstance(leaf, jax.Array):
        data = np.asarray(leaf)
        return type(leaf), data.dtype, data.shape, leaf if data.dtype == object else data.tobytes()
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return jax.Array, leaf.dtype, leaf.shape, jax.typeof(leaf).weak_type, data.tobytes()


def assert_same(actual, wanted):
    assert jax.tree.structure(actual) == jax.tree.structure(wanted)
    assert list(map(bits, jax.tree.leaves(actual))) == list(map(bits, jax.tree.leaves(wanted)))


def round_trip(folder, value, **options):
    pj.save(folder / "saved", value)
    loaded = pj.load(folder / "saved", **options)
    assert_same(loaded, value)
    return loaded


def filled(shapes):
    """Random bits in the place of a result's arrays, which spares compiling it."""
    rng = np.random.default_rng(0)

    def fill(x):
        return np.frombuffer(rng.bytes(x.size * x.dtype.itemsize), x.dtype).reshape(x.shape)

    return jax.tree.map(fill, shapes)
