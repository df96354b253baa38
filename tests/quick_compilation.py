import jax
import pytest


@pytest.fixture(autouse=True)
def unoptimised():
    """Import this into a module whose tiny problems take far longer to compile than to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
