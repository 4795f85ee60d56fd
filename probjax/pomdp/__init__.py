"""Partially observable MDPs: beliefs, and policies over them with true bounds on their value."""

from probjax.pomdp._acting import act, simulate, update, value
from probjax.pomdp._files import Header, read, read_header, write
from probjax.pomdp._model import POMDP, FiniteSolution, Solution
from probjax.pomdp._planning import qmdp, solve, solve_finite
from probjax.pomdp._worlds import from_world

__all__ = [
    "POMDP",
    "FiniteSolution",
    "Header",
    "Solution",
    "act",
    "from_world",
    "qmdp",
    "read",
    "read_header",
    "simulate",
    "solve",
    "solve_finite",
    "update",
    "value",
    "write",
]
