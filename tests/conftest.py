import gc
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import settings

from probjax._core import hardware
from probjax._numerics import methods
from tests.support import EAGER_GPU

# Several workers share a GPU, so none may claim most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

STARTED = time.monotonic()
# These run again, in other ways, what each module's own tests have run.
SWEEPS = "tests/gpu/", "tests/test_contract.py"


def pytest_addoption(parser):
    parser.addoption("--gpu-paths", action="store_true", help="take a GPU's paths on any platform")
    parser.addoption("--minutes", type=float, help="skip the tests that would start after so long")


def pytest_collection_modifyitems(config, items):
    """Against a deadline, the examples come first: they call every function."""
    if config.getoption("--minutes") is not None:
        items.sort(key=lambda x: (x.nodeid.startswith("tests/"), x.nodeid.startswith(SWEEPS)))


def pytest_runtest_setup(item):
    minutes = item.config.getoption("--minutes")
    if minutes is not None and time.monotonic() - STARTED > 60 * minutes:
        pytest.skip("out of time")


@pytest.fixture(autouse=True)
def _paths(request):
    with hardware.assuming(EAGER_GPU if request.config.getoption("--gpu-paths", False) else None):
        yield


@pytest.fixture
def no_fallback(monkeypatch):
    """An unsound parallel pass is spoiled, so the sequential one cannot stand in for it."""

    def spoiler(is_sound, x):
        return jnp.where(is_sound, 1, jnp.nan if x.dtype.kind == "f" else 0).astype(x.dtype)

    def parallel_alone(result, is_sound, sequential):
        return jax.tree.map(lambda x: x * spoiler(is_sound, x), result)

    monkeypatch.setattr(methods, "_if_sound", parallel_alone)
    # A tuning of its own keeps these programs apart in JAX's caches. Lanes have several steps.
    with hardware.assuming(hardware.CPU._replace(lane_entries=0, least_lanes=23)):
        yield


@pytest.fixture(autouse=True)
def _room_to_compile():
    """Compiled code takes memory mappings, and XLA crashes at Linux's default limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
