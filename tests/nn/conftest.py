import equinox as eqx
import jax
import numpy as np
import pytest


@pytest.fixture(scope="session")
def randomised():
    """Builds a module without compiling anything, and gives it random weights, as training would."""

    def build(kind, *args, size=0.1, **kwargs):
        rng, blank = (
            np.random.default_rng(0),
            eqx.filter_eval_shape(kind, *args, **kwargs, key=jax.random.key(0)),
        )
        return jax.tree.map(
            lambda leaf: (
                (size * rng.normal(size=leaf.shape)).astype(leaf.dtype)
                if isinstance(leaf, jax.ShapeDtypeStruct)
                else leaf
            ),
            blank,
        )

    return build
