"""From a file to a model."""

from typing import Any

import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arrays import as_floats, default_float
from probjax.mdp._model import MDP, Sparse
from probjax.pomdp._files import limits, rounding
from probjax.pomdp._files.cells import distributions, row_error, successor_rewards
from probjax.pomdp._files.entries import parse_entries
from probjax.pomdp._files.header import Header, parse_header
from probjax.pomdp._files.table import Table
from probjax.pomdp._files.tokens import FilePath, FormatError, statements_of
from probjax.pomdp._model import POMDP

# Gathering successors beats a matrix product only in a large model with narrow rows.
_MIN_SPARSE_STATES = 128
_MIN_SPARSE_SAVING = 8


def read(
    path: FilePath, *, discount: float | Array | None = None, sparse: bool | None = None
) -> POMDP | MDP:
    """The model in a .pomdp file: a `POMDP`, or an `mdp.MDP` if it has no observations.

    Costs become negative rewards. Rewards are the expected ones, [S, A], except in an MDP whose
    rewards depend on the successor. A malformed file raises ValueError with its line and the cause.

    Args:
        path: the file.
        discount: replaces the file's own, and is needed if it has none.
        sparse: whether the transitions are an `mdp.Sparse`. By default they are if there are at
            least 128 states and no row reaches over an eighth of them, or if dense is too large.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "idle.mdp")
    ...     _ = path.write_text("values: cost states: 1 actions: 1 T: * identity R: * 2")
    ...     read(path, discount=0.5)
    MDP(transitions=[[[1.]]], rewards=[[-2.]], discount=0.5)
    """
    if sparse not in (None, True, False):
        raise ValueError(f"sparse must be True, False or None, but is {sparse!r}")
    if discount is not None:
        discount = checks.with_shape("discount", as_floats("discount", discount), "", ())
        checks.require_fraction("discount", discount)
    with statements_of(path) as statements:
        header, entries = parse_header(statements)
        tables = parse_entries(header, entries)
        discount = header.discount if discount is None else discount
        if discount is None:
            raise FormatError(1, "the header has no 'discount:'. Add one, or pass discount=")
        return _model(header, tables, discount, sparse)


def read_header(path: FilePath) -> Header:
    """The names, start and discount in a .pomdp file. Its entries are not read.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "lawn.mdp")
    ...     _ = path.write_text("states: dry wet actions: 3 start: wet")
    ...     header = read_header(path)
    >>> header.states, header.actions, header.start.tolist()
    (('dry', 'wet'), range(0, 3), [0.0, 1.0])
    """
    with statements_of(path) as statements:
        return parse_header(statements)[0]


def _model(
    header: Header, tables: dict[str, Table], discount: Any, sparse: bool | None
) -> POMDP | MDP:
    shape = len(header.states), len(header.actions)
    moves = distributions(tables["T"], header)
    starts = rounding.run_starts(moves.rows)
    lengths = np.diff(starts, append=len(moves.rows))
    sparse = _is_sparse(tables["T"], header, lengths, sparse)
    width = lengths.max() if sparse else shape[0]
    slots = np.arange(len(moves.rows)) - starts[moves.rows] if sparse else moves.columns

    def per_successor(values: np.ndarray, dtype: Any) -> Any:
        table = np.zeros((len(starts), width), dtype)
        table[moves.rows, slots] = values
        return table.reshape(*shape, width)

    emissions: Any = None
    if header.observations:
        seen = distributions(tables["O"], header)
        emissions = np.zeros(tables["O"].shape)
        emissions[seen.rows % shape[1], seen.rows // shape[1], seen.columns] = seen.probs
    rewards: Any = successor_rewards(tables["R"], moves, emissions)
    if header.values == "cost":
        rewards = 0 - rewards  # Negation would give -0.0.
    if emissions is None and not rounding.is_constant(rewards, starts).all():
        rewards = per_successor(rewards, default_float())
    else:
        rewards = rounding.run_means(rewards, moves.probs, starts).reshape(shape)
    transitions = per_successor(moves.probs, default_float())
    if sparse:
        transitions = Sparse(per_successor(moves.columns, np.int32), transitions)
    if emissions is None:
        return MDP(transitions, rewards, discount)
    return POMDP(header.start, transitions, emissions, rewards, discount)  # pyright: ignore[reportArgumentType]


def _is_sparse(table: Table, header: Header, lengths: np.ndarray, sparse: bool | None) -> bool:
    """The layout for rows of these lengths, if they fit in it."""
    num_states, widest = len(header.states), int(lengths.max())
    if sparse is None:
        is_narrow = num_states >= max(_MIN_SPARSE_STATES, _MIN_SPARSE_SAVING * widest)
        sparse = is_narrow or len(lengths) * num_states > limits.MAX_ARRAY
    size = len(lengths) * (widest if sparse else num_states)
    if size > limits.MAX_ARRAY:
        layout = "padded to that width" if sparse else "with sparse=False"
        fault = (
            f"is the widest, with {widest} successors: {layout} the transitions are too large, "
            f"with {size} entries where at most {limits.MAX_ARRAY} are allowed"
        )
        raise row_error(table, header, int(lengths.argmax()), fault)
    return sparse
