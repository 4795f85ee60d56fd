"""What the tests of .pomdp files share."""

import tempfile
from pathlib import Path

from probjax import pomdp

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
