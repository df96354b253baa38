import jax
import numpy as np
import pytest

from jaxpet._checks import as_array, as_float


@pytest.mark.parametrize("convert", [as_array, as_float])
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["i8", "u8", "u4", ">i8", ">u4"])
def test_large_counts_do_not_wrap(dtype, x64, convert):
    counts = np.array([0, 7, 3 * 2**30, 3 * 2**30], dtype)
    with jax.enable_x64(x64):
        for given in (counts, counts.tolist()):
            assert convert(given).tolist() == counts.tolist()
        assert float(convert(counts[2])) == 3 * 2**30
        assert float(convert(counts).sum()) == pytest.approx(6 * 2**30, rel=1e-6)


def test_the_callers_array_is_never_shared():
    # One of these starts lies on the boundary at which JAX would adopt the memory.
    values = np.zeros(1040, np.float32)
    copies = [as_array(values[start:][:1024]) for start in range(16)]
    values[:] = 1
    assert not np.any(copies)
