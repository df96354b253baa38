"""Derivatives of a solver's answer, from the equation that it satisfies rather than from its iterations."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

Tree = TypeVar("Tree")
Vector = Float[Array, " unknown"]


def constant(tree: Tree) -> Tree:
    """`stop_gradient` for the arrays of any pytree. Give a solver its inputs through this."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree)


def with_implicit_derivatives(
    solution: Tree,
    residual: Callable[[Tree], Tree],
    preconditioner: Tree,
    *,
    tolerance: float | None = None,
    max_steps: int = 2000,
) -> Tree:
    """Return `solution`, with the derivatives that keep `residual(solution)` at 0.

    They are taken by whatever `residual` closes over, forward or reverse and to any order. Each costs one run
    of conjugate gradients, in constant memory. Under `jit`, an undifferentiated call costs nothing.

    Args:
        solution: An array or pytree of one float type, found from `constant` inputs.
        residual: The gradient of the function that was minimised, or any map whose Jacobian is symmetric and
            positive definite on the free unknowns.
        preconditioner: About 1 over that Jacobian's diagonal, shaped like `solution`. It is 0 for unknowns
            that are not free, such as voxels held at 0, and these get a derivative of 0.
        tolerance: The relative residual of the preconditioned system at which to stop. By default 1e-5 in
            float32 and 1e-10 in float64.
        max_steps: A cap on the steps of conjugate gradients.
    """
    flat, unflatten = ravel_pytree(constant(solution))
    flat_residual = eqx.filter_closure_convert(lambda x: ravel_pytree(residual(unflatten(x)))[0], flat)
    scale = jnp.sqrt(ravel_pytree(constant(preconditioner))[0]).astype(flat.dtype)
    if tolerance is None:
        tolerance = 1e-10 if flat.dtype == jnp.float64 else 1e-5
    return unflatten(_root(flat_residual, flat, scale, tolerance=tolerance, max_steps=max_steps))


@eqx.filter_custom_jvp
def _root(_residual: Callable[[Vector], Vector], solution: Vector, _scale: Vector, **_: Any) -> Vector:
    return solution


@_root.def_jvp
def _root_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...], **limits: Any) -> tuple[Vector, Vector]:
    residual, _, scale = primals
    solution = _root(*primals, **limits)
    if not jax.tree.leaves(tangents[0]):
        return solution, jnp.zeros_like(solution)

    def scaled(values: Vector) -> Vector:
        return jnp.where(scale > 0, scale * values, 0)

    _, push = eqx.filter_jvp(lambda moved: moved(solution), (residual,), (tangents[0],))
    if push is None:
        return solution, jnp.zeros_like(solution)
    _, jacobian = jax.linearize(residual, solution)
    # Scaling both sides frees the system from the unit of the unknowns, which float32 could not square.
    step = jax.lax.custom_linear_solve(
        lambda u: scaled(jacobian(scaled(u))),
        scaled(push),
        lambda product, target: _conjugate_gradients(product, target, **limits),
        symmetric=True,
    )
    return solution, -scaled(step)


def _conjugate_gradients(
    product: Callable[[Vector], Vector], target: Vector, tolerance: float, max_steps: int
) -> Vector:
    size = jnp.abs(target).max()
    size = jnp.where(size > 0, size, 1)
    # A ridge at the level of rounding keeps the answer finite where the minimum is not unique.
    ridge = jnp.finfo(target.dtype).eps
    unit_answer, _ = jax.scipy.sparse.linalg.cg(
        lambda u: product(u) + ridge * u, target / size, tol=tolerance, maxiter=max_steps
    )
    return size * unit_answer
