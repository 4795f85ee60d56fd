import gc
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from probjax._core import hardware

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu-paths", action="store_true", help="take a GPU's paths on any platform")


@pytest.fixture(autouse=True)
def _paths(request):
    # Most tests have short series, which a GPU would take sequentially.
    eager = hardware.GPU._replace(parallel_steps=2, written_out_entries=0)
    with hardware.assuming(eager if request.config.getoption("--gpu-paths", False) else None):
        yield


@pytest.fixture
def gpu_paths():
    with hardware.assuming(hardware.GPU):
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
