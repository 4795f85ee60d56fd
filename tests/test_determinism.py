"""Processes that share a compilation cache, or a mesh, must make the same program of one call."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import hashlib, jax
from probjax import decision, hmm, lds
from tests.calls import calls

table = calls()

def text(kernel, transform=lambda f: f, **more):
    arguments, options, _ = table[kernel]
    function = transform(lambda *arguments: kernel(*arguments, **options | more))
    return jax.jit(function).lower(*arguments).as_text()

texts = [text(hmm.em), text(decision.em, learn=None), text(lds.em, learn=None)]
texts += [text(lds.log_likelihood, jax.grad), text(hmm.log_likelihood, jax.grad)]
texts += [text(lds.smooth, method="parallel")]
print(*(hashlib.sha256(text.encode()).hexdigest() for text in texts))
"""


def digests(seed):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"PYTHONHASHSEED": seed},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout.split()


def test_programs_do_not_depend_on_the_order_of_sets():
    first, second = digests("1"), digests("2")
    assert len(first) == 6
    assert first == second
