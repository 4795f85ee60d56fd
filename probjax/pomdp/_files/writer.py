"""From a model to a file."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from probjax._core import checks
from probjax._core.arrays import is_traced
from probjax._core.replacing import replacing
from probjax.mdp import _arguments as mdp_arguments
from probjax.mdp._model import MDP, Sparse
from probjax.pomdp import _arguments as pomdp_arguments
from probjax.pomdp._files import rounding
from probjax.pomdp._files.cells import Cells
from probjax.pomdp._files.tokens import FilePath, name_fault
from probjax.pomdp._model import POMDP

_BLOCK_NUMBERS = 2**16


def write(
    path: FilePath,
    model: POMDP | MDP,
    *,
    states: Iterable[str] | range | None = None,
    actions: Iterable[str] | range | None = None,
    observations: Iterable[str] | range | None = None,
) -> None:
    """Save a `POMDP` or an `mdp.MDP` as a .pomdp file, with the fewest digits that keep its values.

    The format has no forbidden actions and no time axis. If anything fails, a file that was
    already there stays as it was.

    Args:
        path: the file.
        model: dense or sparse, with rewards in any form.
        states, actions, observations: their names, as in a `Header`. By default they are numbered.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "idle.mdp")
    ...     write(path, MDP([[[1]]], [0.1], 0.5), actions=["wait"])
    ...     path.read_text().splitlines()[-3:]
    ['actions: wait', 'T: wait : 0 1.0', 'R: wait : 0 : * 0.1']
    """
    rewards, discount = _checked_payoffs(model)
    num_states, num_actions, _ = rewards.shape
    names = {
        "states": _names("states", states, num_states),
        "actions": _names("actions", actions, num_actions),
    }
    if isinstance(model, POMDP):
        names["observations"] = _names("observations", observations, model.emissions.shape[-1])
    elif observations is not None:
        raise ValueError("observations must be None, because an MDP has none to name")
    with replacing(path) as file:
        file.writelines(line.encode("ascii") for line in _lines(model, rewards, discount, names))


def _checked_payoffs(model: POMDP | MDP) -> tuple[np.ndarray, np.ndarray]:
    """The rewards [S, A, 1 or B] and the discount [1] of a model that the format can hold."""
    if not isinstance(model, POMDP | MDP):
        raise TypeError(f"model must be of type POMDP or MDP, not {type(model).__name__}")
    if is_traced(model):
        raise TypeError("model is traced, so it has no values to write: call write outside jit")
    kind = pomdp_arguments.MODEL if isinstance(model, POMDP) else mdp_arguments.MODEL
    with jax.ensure_compile_time_eval():
        checked = kind.check("model", kind.convert("model", model), {})
        checks.require_finite("model.rewards", model.rewards)
    return np.asarray(checked.rewards), np.asarray(checked.discount).reshape(1)


def _names(argument: str, given: Iterable[Any] | None, count: int) -> Sequence[Any]:
    if given is None or (isinstance(given, range) and given == range(count)):
        return range(count)
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise ValueError(f"{argument} must be a sequence of {count} names, but is {given!r}")
    names: dict[str, None] = {}
    for name in map(str, given):
        if fault := name_fault(name, names):
            raise ValueError(f"{argument} cannot be written: {fault}")
        names[name] = None
    if len(names) != count:
        raise ValueError(f"{argument} must have {count} names, but has {len(names)}")
    return list(names)


def _lines(
    model: POMDP | MDP, rewards: np.ndarray, discount: np.ndarray, names: dict[str, Sequence[Any]]
) -> Iterator[str]:
    states, actions = names["states"], names["actions"]
    yield f"discount: {next(_digits(discount))}\nvalues: reward\n"
    for keyword, items in names.items():
        yield f"{keyword}: {len(items) if isinstance(items, range) else ' '.join(items)}\n"
    if isinstance(model, POMDP):
        start, _ = _cells(np.asarray(model.initial).reshape(1, 1, -1))
        given = dict(zip(start.columns, _digits(start.probs), strict=True))
        yield f"start: {_full_row(given, len(states))}\n"
    moves, move_rewards = _cells(model.transitions, rewards)
    yield from _distributions("T", moves, actions, states, states)
    unseen = ""
    if isinstance(model, POMDP):
        emissions = np.asarray(model.emissions)
        by_state = emissions.swapaxes(0, 1) if emissions.ndim == 3 else emissions[:, None]
        seen, _ = _cells(by_state)
        emitting = actions if emissions.ndim == 3 else ["*"]
        yield from _distributions("O", seen, emitting, states, names["observations"])
        unseen = " : *"
    if rewards.shape[-1] == 1:
        paid, rows, successors = rewards.reshape(-1), np.arange(rewards.size), ["*"]
        columns = np.zeros_like(rows)
    else:
        paid, rows, columns, successors = move_rewards, moves.rows, moves.columns, states
    kept = paid != 0
    for row, column, text in zip(rows[kept], columns[kept], _digits(paid[kept]), strict=True):
        yield f"{_opening('R', row, actions, states)} : {successors[column]}{unseen} {text}\n"


def _cells(table: Any, rewards: Any = 0.0) -> tuple[Cells, np.ndarray]:
    """The cells of a dense or sparse table, and their rewards. Repeated successors are merged."""
    probs = np.asarray(table.probs if isinstance(table, Sparse) else table)
    places = state, action, slot = np.nonzero(probs)
    columns = np.asarray(table.next_states)[places] if isinstance(table, Sparse) else slot
    width = int(columns.max()) + 1
    keys = (state * probs.shape[1] + action) * width + columns
    order = np.argsort(keys, kind="stable")
    starts, weights = rounding.run_starts(keys[order]), probs[places][order].astype(float)
    rewards = np.broadcast_to(rewards, probs.shape)[places][order]
    paid = rounding.run_means(rewards, weights, starts).astype(rewards.dtype)
    rows, columns = np.divmod(keys[order][starts], width)
    # Other readers want sums nearer 1 than the library does, and no probability above 1.
    merged = np.add.reduceat(weights, starts)
    merged /= rounding.divisors(probs.sum(-1, dtype=float).reshape(-1), probs.dtype)[rows]
    return Cells(rows, columns, np.minimum(merged, 1).astype(probs.dtype)), paid


def _distributions(
    keyword: str, cells: Cells, actions: Sequence[Any], states: Sequence[Any], items: Sequence[Any]
) -> Iterator[str]:
    """A line for a row that is mostly full, and otherwise a line for each cell."""
    texts = zip(cells.columns, _digits(cells.probs), strict=True)
    for row, length in enumerate(np.bincount(cells.rows).tolist()):
        opening = _opening(keyword, row, actions, states)
        given = dict(itertools.islice(texts, length))
        if 2 * length > len(items):
            yield f"{opening} {_full_row(given, len(items))}\n"
        else:
            yield from (f"{opening} : {items[i]} {text}\n" for i, text in given.items())


def _full_row(given: dict[int, str], width: int) -> str:
    return " ".join(given.get(column, "0") for column in range(width))


def _opening(keyword: str, row: int, actions: Sequence[Any], states: Sequence[Any]) -> str:
    state, action = divmod(row, len(actions))
    return f"{keyword}: {actions[action]} : {states[state]}"


def _digits(numbers: np.ndarray) -> Iterator[str]:
    """The shortest text that gives each number back. Adding 0 takes the sign off -0.0."""
    for first in range(0, len(numbers), _BLOCK_NUMBERS):
        with np.printoptions(legacy=False):
            texts = (numbers[first : first + _BLOCK_NUMBERS] + 0).astype(str).tolist()
        yield from texts
