"""The number of devices is fixed when JAX starts, so these tests run in processes of their own."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SECONDS = 900


@contextlib.contextmanager
def started(name, log, num_devices, **variables):
    """Pytest on one file of this folder, ended on the way out if it still runs."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(num_devices), **variables}
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_FLAGS", "PYTEST_"))}
    command = [sys.executable, "-m", "pytest", "-n", "0", "-p", "no:cacheprovider", HERE / name]
    with log.open("w") as output:
        child = subprocess.Popen(
            command, cwd=ROOT, env=inherited | settings, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            yield child
        finally:
            child.kill()
            child.wait()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("four_calls.py", marks=pytest.mark.old_jax),
        "four_em.py",
        "four_states.py",
        "four_sweeps.py",
    ],
)
def test_on_four_devices(name, tmp_path):
    with started(name, tmp_path / "log", 4) as child:
        assert child.wait(SECONDS) == 0, (tmp_path / "log").read_text()


def test_in_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    logs = [tmp_path / "first", tmp_path / "second"]
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(started("two_processes.py", log, 2, PORT=port, RANK=str(rank)))
            for rank, log in enumerate(logs)
        ]
        for child in children:
            assert child.wait(SECONDS) == 0, "\n".join(log.read_text() for log in logs)
