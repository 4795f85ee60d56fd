"""Models given as SciPy's sparse matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arrays import as_array, as_floats, default_float
from probjax.mdp._model import MDP, Sparse

# Padding is refused only if it is both huge and most of the model.
_HUGE = 2**28
_MAX_GROWTH = 16


def from_scipy(transitions: Any, rewards: Any, discount: float | Array) -> MDP:
    """The sparse MDP of SciPy matrices in any format. Rows are padded to the longest.

    Args:
        transitions: a sequence of A sparse [S, S] matrices, as in pymdptoolbox, or one sparse
            [S * A, S] matrix whose row s * A + a is for state s and action a, as in QuantEcon.
            Duplicate entries add up. An empty row forbids its action, whatever the reward.
        rewards: [S], [S, A], [S * A] with one matrix, or one per successor: sparse matrices in
            the form of `transitions`.
        discount: as in `MDP`.

    >>> from scipy.sparse import csr_array
    >>> stay, move = csr_array([[1, 0], [0, 1]]), csr_array([[0, 1], [0, 0]])
    >>> from_scipy([stay, move], [3, 5], 0.9).rewards.tolist()
    [[3.0, 3.0], [5.0, -inf]]
    """
    from scipy import sparse

    matrix = _stacked("transitions", transitions)
    num_rows, num_states = matrix.shape
    shape = num_states, num_rows // num_states
    lengths = np.diff(matrix.indptr)
    _check_lengths(lengths.reshape(shape))
    filled = np.arange(lengths.max()) < lengths[:, None]

    def padded(entries: np.ndarray, dtype: Any) -> np.ndarray:
        table = np.zeros(filled.shape, dtype)
        table[filled] = entries
        return table.reshape(*shape, -1)

    if sparse.issparse(rewards) or (_is_sequence(rewards) and sparse.issparse(rewards[0])):
        payments = _stacked("rewards", rewards)
        if payments.shape != matrix.shape:
            raise ValueError(
                f"rewards must match transitions, with (S, A) = {shape}, but is sparse with "
                f"(S, A) = {(payments.shape[1], payments.shape[0] // payments.shape[1])}"
            )
        entries = payments[np.repeat(np.arange(num_rows), lengths), matrix.indices]
        rewards = padded(as_floats("rewards", entries), default_float())
    else:
        rewards = _per_action(as_floats("rewards", rewards), shape, sparse.issparse(transitions))
    if not lengths.all():
        empty = np.expand_dims(lengths.reshape(shape) == 0, tuple(range(2, rewards.ndim)))
        rewards = jnp.where(empty, -jnp.inf, rewards)
    tables = padded(matrix.indices, np.int32), padded(matrix.data, default_float())
    return MDP(Sparse(*tables), rewards, discount)  # pyright: ignore[reportArgumentType]


def _is_sequence(value: Any) -> bool:
    """Whether it could hold matrices. pymdptoolbox keeps them in arrays of objects too."""
    objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    return (objects or isinstance(value, list | tuple)) and len(value) > 0


def _stacked(name: str, given: Any) -> Any:
    """A new CSR array [S * A, S] of floats, without duplicates or zeros."""
    from scipy import sparse

    single = sparse.issparse(given)
    if not (single or _is_sequence(given)):
        raise ValueError(
            f"{name} must be a SciPy sparse matrix, or a sequence of one or more, but is of type "
            f"{type(given).__name__}. Dense arrays go straight into MDP"
        )
    matrices, parts = [given] if single else given, []
    for action, matrix in enumerate(matrices):
        label = name if single else f"{name}[{action}]"
        if not sparse.issparse(matrix):
            seen = type(matrix).__name__
            raise ValueError(f"{label} must be a SciPy sparse matrix, but is of type {seen}")
        size = matrices[0].shape[-1]
        if single and (matrix.ndim != 2 or 0 in matrix.shape or matrix.shape[0] % size):
            raise checks.shape_error(label, matrix, "[S * A, S]")
        if not single and (matrix.shape != (size, size) or size == 0):
            raise checks.shape_error(label, matrix, f"[S, S] = {(size, size)}, with S at least 1")
        # SciPy's conversions may write to their input, and its astype adds duplicates as integers.
        entries = matrix.copy().tocoo()
        rows = entries.row.astype(np.int64) * len(matrices) + action
        parts.append((as_array(label, entries.data).astype(float), rows, entries.col))
    data, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    height, width = matrices[0].shape
    stacked = sparse.csr_array((data, (rows, columns)), shape=(height * len(matrices), width))
    stacked.eliminate_zeros()
    return stacked


def _check_lengths(lengths: np.ndarray) -> None:
    """Refuse rows [S, A] of these lengths if they leave a state no action, or pad badly."""
    if not lengths.any(1).all():
        raise ValueError(
            f"transitions must give each state an action, but state {lengths.any(1).argmin()} has "
            "only empty rows. A state that ends an episode should lead to itself"
        )
    longest, stored = int(lengths.max()), int(lengths.sum())
    if longest * lengths.size > max(_HUGE, _MAX_GROWTH * stored):
        state, action = divmod(int(lengths.argmax()), lengths.shape[1])
        raise ValueError(
            f"transitions must have rows of similar length, but the row of state {state}, action "
            f"{action} has {longest} entries: padding all rows to that would turn {stored} "
            f"entries into {longest * lengths.size}, over {_MAX_GROWTH} times as many"
        )


def _per_action(rewards: Any, shape: tuple[int, int], allow_flat: bool) -> Any:
    """Dense rewards as [S, A]."""
    wanted = {"[S]": shape[:1], "[S, A]": shape}
    if allow_flat:
        wanted["[S * A]"] = (shape[0] * shape[1],)
    if np.shape(rewards) not in wanted.values():
        forms = " or ".join(f"{axes} = {sizes}" for axes, sizes in wanted.items())
        raise checks.shape_error("rewards", rewards, f"{forms}, or be sparse like transitions")
    # NumPy's operations keep constants concrete inside jit, where they can still be checked.
    xp = np if isinstance(rewards, np.ndarray) else jnp
    return xp.broadcast_to(rewards.reshape(shape[0], -1), shape)
