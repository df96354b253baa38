import enum
import gc
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpet as jp
from jaxpet._module import Module


class Colour(enum.IntEnum):
    RED = 0
    BLUE = 1


class Affine(Module):
    slope: jax.Array
    power: int = eqx.field(static=True, default=1)
    colour: jax.Array | None = eqx.field(metadata={"names": Colour}, default=None)

    def __call__(self, x):
        return self.slope * x**self.power

    def shifted(self, x, by=1.0):
        """Adds."""
        return self(x) + by


def test_jit_never_gives_another_objects_result():
    kept = []
    for value in range(12):
        # Freed arrays hand their addresses to the next ones.
        slope = jnp.float32(value // 2)
        module = Affine(slope, power=1 + value % 2)
        assert jax.jit(module)(2.0) == (value // 2) * 2 ** (1 + value % 2)
        assert jax.jit(module.shifted)(2.0) == module(2.0) + 1
        kept += [jax.jit(module)] if value % 3 == 0 else []
        del module, slope
        gc.collect(0)


def test_jit_of_one_method_twice_inside_a_trace():
    def twice(slope, x):
        module = Affine(slope)
        first, second = jax.jit(module.shifted), jax.jit(module.shifted)
        return first(x) + second(x) + jax.jit(fixed.shifted)(x) + held(x)

    fixed = Affine(jnp.float32(5))
    held = jax.jit(fixed.shifted)
    assert jax.jit(jax.value_and_grad(twice))(3.0, 2.0) == (36, 4)


def test_equal_objects_share_one_program():
    traces = []

    @eqx.filter_jit
    def call(method, x):
        traces.append(1)
        return method(x)

    assert [call(Affine(jnp.float32(slope)).shifted, jnp.ones(())) for slope in (1, 2)] == [2, 3]
    assert len(traces) == 1
    assert Affine(jnp.ones(3)) == Affine(jnp.ones(3)) != Affine(jnp.zeros(3))
    assert Affine(2.0, 3) == Affine(2.0, 3) != Affine(2.0, 4)
    assert hash(Affine(2.0, 3)) == hash(Affine(2.0, 3))


def test_a_method_keeps_its_help():
    method = Affine(1.0).shifted
    assert (method.__name__, method.__doc__) == ("shifted", "Adds.")
    assert list(inspect.signature(method).parameters) == ["x", "by"]


@pytest.mark.parametrize(
    ("slope", "colour", "text"),
    [
        (np.float32(0.1), np.int32(1), "slope=0.1, power=1, colour=BLUE"),
        (np.arange(2.0), np.arange(2), "slope=[0, 1], power=1, colour=[RED, BLUE]"),
        (
            np.eye(3),
            np.arange(9) % 2,
            "slope=float64[3, 3] from 0 to 1, power=1, colour=int64[9] of 5 RED, 4 BLUE",
        ),
        (np.full(9, np.nan), None, "slope=float64[9] with NaN, power=1"),
        (np.broadcast_to(1.0, (2**20, 2**20)), None, "slope=float64[1048576, 1048576], power=1"),
    ],
)
def test_values_are_printed(slope, colour, text):
    assert repr(Affine(slope, 1, colour)) == f"Affine({text})"


def test_traced_values_are_not_read():
    texts = []
    jax.eval_shape(lambda x: texts.append(repr(Affine(x))), jnp.ones(2))
    assert texts == ["Affine(slope=traced float32[2], power=1)"]


def test_an_operator_is_a_function_and_prints_its_kind_and_shapes():
    A = jp.MatrixOperator(np.arange(6.0).reshape(2, 3))
    np.testing.assert_array_equal(jax.jit(A)(np.ones(3)), [3, 12])
    np.testing.assert_array_equal(jax.jit(A.T)(np.ones(2)), [3, 5, 7])
    assert repr(0.5 * A) == "Scaled((3,) -> (2,), operator=MatrixOperator((3,) -> (2,)), scale=0.5)"
    assert "MatrixOperator((3,) -> (2,))" in repr(eqx.nn.Lambda(A))
