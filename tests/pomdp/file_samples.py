"""What the tests of .pomdp files share."""

import tempfile
from pathlib import Path

import numpy as np

from probjax import mdp, pomdp

CELLAR = """\
# Is the cellar damp?
discount: 0.9
values: reward
states: dry damp
actions: look air
observations: 2
start: 0.25 0.75
T: look identity
T: air : dry reset
T: air : damp uniform
O: * uniform
O: look
0.9 0.1
0.2 0.8
R: * : * : * : * -1
R: air : dry : * : * -2
R: air : damp : dry 8 10
"""


def read_text(text, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.pomdp")
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return pomdp.read(path, **options)


def dense(model):
    """The transitions [S, A, S], and the same times the rewards."""
    is_sparse = isinstance(model.transitions, mdp.Sparse)
    probs = np.asarray(model.transitions.probs if is_sparse else model.transitions, float)
    rewards = np.asarray(model.rewards, float)
    paid = probs * rewards.reshape(rewards.shape + (1,) * (3 - rewards.ndim))
    if not is_sparse:
        return probs, paid
    leads_to = np.eye(len(probs))[np.asarray(model.transitions.next_states)]
    return tuple(np.einsum("sab,sabt->sat", x, leads_to) for x in (probs, paid))
