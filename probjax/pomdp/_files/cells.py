"""From tables of rules to the positive probabilities, and the rewards that go with them."""

from typing import NamedTuple

import numpy as np

from probjax._core.arrays import default_float
from probjax.pomdp._files import rounding
from probjax.pomdp._files.header import Header
from probjax.pomdp._files.table import Table
from probjax.pomdp._files.tokens import FormatError


class Cells(NamedTuple):
    """Positive probabilities, in order. The row of state s and action a is s * A + a."""

    rows: np.ndarray
    columns: np.ndarray
    probs: np.ndarray


def distributions(table: Table, header: Header) -> Cells:
    """The cells of T or O, checked and renormalised."""
    num_actions, num_states, _ = table.shape
    states, actions = np.divmod(np.arange(num_states * num_actions, dtype=np.int32), num_actions)
    sums, blocks = np.zeros(len(states)), []
    for rows, columns in table.nonzero_candidates((actions, states)):
        probs = table.values((actions[rows], states[rows], columns))
        starts, kept = rounding.run_starts(rows), probs > 0
        sums[rows[starts]] = np.add.reduceat(probs, starts)
        blocks.append((rows[kept].astype(np.int32), columns[kept].astype(np.int32), probs[kept]))
    if (off := rounding.is_off(sums)).any():
        row = int(off.argmax())
        raise row_error(table, header, row, f"sums to {sums[row]:.6g}, not 1")
    rows, columns, probs = map(np.concatenate, zip(*blocks, strict=True))
    probs /= rounding.divisors(sums, default_float())[rows]
    return Cells(rows, columns, probs)


def row_error(table: Table, header: Header, row: int, fault: str) -> FormatError:
    state, action = divmod(row, len(header.actions))
    line, is_given = table.last_line((action, state))
    label = f"the row '{table.name}: {header.actions[action]} : {header.states[state]}'"
    if is_given:
        return FormatError(line, f"{label}, last written on this line, {fault}")
    return FormatError(line, f"the file ends without {label}, which must sum to 1")


def successor_rewards(table: Table, moves: Cells, emissions: np.ndarray | None) -> np.ndarray:
    """The reward of each move, averaged over the observations [A, S, O] if there are any."""
    num_actions, num_states = table.shape[:2]
    states, actions = np.divmod(moves.rows, num_actions)
    if emissions is None or not table.depends_on(3):
        return table.values((actions, states, moves.columns))
    if table.depends_on(1):
        return _over_observations(table, (actions, states, moves.columns), emissions)
    # Every state that leads to the same successor earns the same: average once for all of them.
    each_action, successors = np.divmod(np.arange(num_actions * num_states), num_states)
    means = _over_observations(table, (each_action, successors, successors), emissions)
    return means.reshape(num_actions, num_states)[actions, moves.columns]


def _over_observations(
    table: Table, moves: tuple[np.ndarray, ...], emissions: np.ndarray
) -> np.ndarray:
    """Only the observations that a rule singles out are visited: the rest share one reward."""
    rewards = table.values(moves)
    num_possible = np.count_nonzero(emissions, axis=-1)
    for places, seen in table.overridden(moves):
        actions, states, successors = (axis[places] for axis in moves)
        probs, starts = emissions[actions, successors, seen], rounding.run_starts(places)
        singled = np.add.reduceat(probs * table.values((actions, states, successors, seen)), starts)
        # Rounding must leave no trace of a huge reward that was overridden everywhere.
        has_rest = np.add.reduceat(probs > 0, starts) < num_possible[actions, successors][starts]
        rest = (1 - np.add.reduceat(probs, starts)) * has_rest
        rewards[places[starts]] = singled + rest * rewards[places[starts]]
    return rewards
