import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

matplotlib.use("agg")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def released_programs():
    """Each compiled program keeps memory mappings, of which Linux allows a process only 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 20_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("JAXPET_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXPET_REFERENCE_DATA does not name the folder of STIR's and CVXPY's results")
    return Path(folder)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
