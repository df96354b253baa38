import subprocess
import sys

import pytest

import jaxpet as jp

FIRST_USE = """
import sys
import jaxpet as jp
import jaxpet.cli
assert "jax" not in sys.modules

import jax
settings = dict(jax.config.values)

@jax.jit
def first_use(x):
    jp.stopping, jp.scanners, jp.mlem, jp.projector, jp.priors
    assert not {"matplotlib", "nibabel", "optax", "pydicom"} & set(sys.modules)
    [getattr(jp, name) for name in jp.__all__]
    return x

with jax.checking_leaks():
    first_use(1.0)
assert settings.items() <= jax.config.values.items()
"""


def test_names_load_on_first_use_even_under_jit_and_change_no_setting():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def test_public_names_are_listed_and_others_are_missing():
    assert {"mlem", "ImageGrid", "io"} <= set(dir(jp))
    assert jp.fbp is jp.solvers.fbp
    with pytest.raises(AttributeError, match="no attribute 'mlme'"):
        _ = jp.mlme
