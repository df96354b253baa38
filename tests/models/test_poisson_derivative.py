import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpet as jp

KEY, IMAGE = jax.random.key(0), np.array([30.0, 40.0], np.float32)
MODEL = jp.EmissionModel(jp.MatrixOperator(np.array([[1.0, 2.0], [3.0, 1.0]])))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_a_derivative_by_the_dose_is_refused(differentiate):
    with pytest.raises(TypeError, match="stop_gradient"):
        differentiate(lambda dose: MODEL.sample(KEY, dose * IMAGE).sum())(1.0)


def test_counts_that_are_held_fixed_can_be_trained_on():
    @jax.jit
    def loss(weight):
        image = jax.lax.stop_gradient(weight * IMAGE)
        counts = jax.lax.map(lambda image: jax.lax.stop_gradient(MODEL).sample(KEY, image), image[None])
        return jnp.sum(weight * counts), counts

    gradient, counts = jax.grad(loss, has_aux=True)(1.0)
    assert gradient == counts.sum() > 0
