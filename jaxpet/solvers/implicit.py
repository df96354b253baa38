"""Derivatives of a solver's answer, from the equation that it satisfies rather than from its iterations."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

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
    converged: ArrayLike = True,
    tolerance: float | None = None,
    max_steps: int = 2000,
) -> Tree:
    """Return `solution`, with the derivatives that keep `residual(solution)` at 0.

    They are taken by whatever `residual` closes over, forward or reverse and to any order. Each costs one run
    of conjugate gradients, in constant memory, and is NaN if that fails. Under `jit`, an undifferentiated
    call costs nothing.

    Args:
        solution: An array or pytree of one float type, found from `constant` inputs.
        residual: The gradient of the function that was minimised, or any map whose Jacobian is symmetric and
            positive definite on the free unknowns.
        preconditioner: About 1 over that Jacobian's diagonal, shaped like `solution`. It is 0 for unknowns
            that are not free, such as voxels held at 0, and these get a derivative of 0.
        converged: Whether `solution` is one. If not, its derivatives are NaN.
        tolerance: The relative residual of the preconditioned system at which to stop. By default 1e-5 in
            float32 and 1e-10 in float64.
        max_steps: A cap on the steps of conjugate gradients.
    """
    flat, unflatten = ravel_pytree(constant(solution))
    flat_residual = eqx.filter_closure_convert(lambda x: ravel_pytree(residual(unflatten(x)))[0], flat)
    scale = jnp.sqrt(ravel_pytree(constant(preconditioner))[0]).astype(flat.dtype)
    if tolerance is None:
        tolerance = 1e-10 if flat.dtype == jnp.float64 else 1e-5
    return unflatten(
        _root(flat_residual, flat, scale, jnp.asarray(converged), tolerance=tolerance, max_steps=max_steps)
    )


@eqx.filter_custom_jvp
def _root(
    _residual: Callable[[Vector], Vector], solution: Vector, _scale: Vector, _converged: Array, **_: Any
) -> Vector:
    return solution


@_root.def_jvp
def _root_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...], **limits: Any) -> tuple[Vector, Vector]:
    residual, _, scale, converged = primals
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
        lambda product, target: _conjugate_gradients(product, target, converged, **limits),
        symmetric=True,
    )
    return solution, -scaled(step)


def _conjugate_gradients(
    product: Callable[[Vector], Vector], target: Vector, converged: Array, tolerance: float, max_steps: int
) -> Vector:
    import lineax  # Slow to import.

    size, structure = jnp.abs(target).max(), jax.ShapeDtypeStruct(target.shape, target.dtype)
    operator = lineax.FunctionLinearOperator(product, structure, lineax.positive_semidefinite_tag)
    # Lineax calls a curvature under `200 eps n` singular, which in float32 is all of a large image's.
    # A constant preconditioner changes no step, and brings that limit down to `100 eps`.
    constant = lineax.IdentityLinearOperator(structure) * jnp.asarray(2 * target.size, target.dtype)
    found = lineax.linear_solve(
        operator,
        jnp.where(converged, target / jnp.where(size > 0, size, 1), 0),
        lineax.CG(rtol=tolerance, atol=tolerance, max_steps=max_steps, stabilise_every=None),
        options={"preconditioner": lineax.TaggedLinearOperator(constant, lineax.positive_semidefinite_tag)},
        throw=False,
    )
    # A replicate that the caller has masked out asks for nothing, and must not spoil a sum over the others.
    is_sound = (converged & (found.result == lineax.RESULTS.successful)) | (size == 0)
    return jnp.where(is_sound, size * found.value, jnp.nan)
