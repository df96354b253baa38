"""One JAX primitive for every linear map with a hand-written adjoint.

This is the only file that touches low-level JAX. `custom_vjp` has no forward mode, `linear_call` no vmap
and `custom_vmap` no reverse mode; a primitive has them all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Float, PyTree

from jaxpet.operators.frozen import in_precision


class Kernels(Protocol):
    """A linear map and its adjoint on arrays with a last batch axis.

    It must hash and compare by value, or every call retraces. Arrays go in `tables`, where kernels thaw the
    frozen ones. Derivatives by the others come from differentiating the kernels, or their `differentiable`
    twin if they have one.
    """

    def forward(self, tables: Any, x: Float[Array, "*in batch"], /) -> Float[Array, "*out batch"]: ...

    def adjoint(self, tables: Any, y: Float[Array, "*out batch"], /) -> Float[Array, "*in batch"]: ...


def apply_kernels(
    kernels: Kernels,
    tables: PyTree[Array],
    x: Float[Array, "..."],
    out_shape: tuple[int, ...],
    *,
    adjoint: bool,
) -> Float[Array, "..."]:
    """Apply one of the kernels, with every vmap axis of `x` folded into its batch axis."""
    leaves, tree = jax.tree.flatten(in_precision(tables, x.dtype))
    operands, shapes = _varying_alike(x[..., None], *leaves), (x.shape, out_shape)
    return _linear.bind(*operands, kernels=kernels, tree=tree, shapes=shapes, adjoint=adjoint)[..., 0]


def _varying_alike(*operands: Array) -> list[Array]:
    """Under `shard_map`, mark each operand as differing between devices wherever another one does."""
    own = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    return [jax.lax.pcast(a, m, to="varying") if m else a for a, m in zip(operands, missing, strict=True)]


def _run(x: Array, *leaves: Array, kernels: Kernels, tree: Any, shapes: Any, adjoint: bool) -> Array:
    if x.size == 0 or 0 in shapes[1]:
        return jnp.zeros_like(x, shape=(*shapes[1], x.shape[-1]))
    return (kernels.adjoint if adjoint else kernels.forward)(jax.tree.unflatten(tree, leaves), x)


def _abstract(x: Any, *_: Any, shapes: Any, **__: Any) -> Any:
    spec = PartitionSpec(*(None for _ in shapes[1]), x.sharding.spec[-1])
    return x.update(shape=(*shapes[1], x.shape[-1]), sharding=x.sharding.update(spec=spec), weak_type=False)


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    """Compile the kernels as plain arithmetic that knows of no mesh, in a form that shards by batch."""
    parts = math.gcd(_devices_left(context.module_context.axis_context), context.avals_in[0].shape[-1])

    def run(x: Array, *leaves: Array) -> Array:
        if parts == 1:
            return _run(x, *leaves, **params)
        # Kernels merge the batch with other axes, and the compiler would have to gather it to do that.
        split = x.reshape(*x.shape[:-1], parts, x.shape[-1] // parts)
        y = jax.vmap(lambda part: _run(part, *leaves, **params), in_axes=-2, out_axes=-2)(split)
        return jax.lax.collapse(y, y.ndim - 2)

    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        plain = [ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
        return mlir.lower_fun(run, multiple_results=False)(context.replace(avals_in=plain), *operands)


def _devices_left(axes: Any) -> int:
    """How many devices the compiler may still spread an operation over."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    (x, *leaves), (x_dot, *leaves_dot) = primals, tangents
    terms = [] if isinstance(x_dot, ad.Zero) else [_linear.bind(x_dot, *leaves, **params)]
    moving = {i: dot for i, dot in enumerate(leaves_dot) if not isinstance(dot, ad.Zero)}
    if moving:
        twin = params | {"kernels": getattr(params["kernels"], "differentiable", params["kernels"])}

        def of_tables(changed: dict[int, Array]) -> Array:
            return _run(x, *(changed.get(i, leaf) for i, leaf in enumerate(leaves)), **twin)

        terms.append(jax.jvp(of_tables, ({i: leaves[i] for i in moving},), (moving,))[1])
    return _linear.bind(*primals, **params), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: Any, _: Any, *leaves: Array, shapes: Any, adjoint: bool, **params: Any
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * (1 + len(leaves))
    result = _linear.bind(cotangent, *leaves, shapes=shapes[::-1], adjoint=not adjoint, **params)
    return [result, *(None for _ in leaves)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        x = jnp.moveaxis(operands[0], axes[0], -2)
        y = _linear.bind(jax.lax.collapse(x, x.ndim - 2), *operands[1:], **params)
        return y.reshape(*y.shape[:-1], *x.shape[-2:]), y.ndim - 1

    # Members with their own tables share no work.
    def member(own: dict[int, Array]) -> Array:
        return _linear.bind(*(own.get(i, operand) for i, operand in enumerate(operands)), **params)

    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    return jax.lax.map(member, mapped), 0


_linear = Primitive("jaxpet_linear")
_linear.def_impl(jax.jit(_run, static_argnames=("kernels", "tree", "shapes", "adjoint")))
_linear.def_abstract_eval(_abstract)
mlir.register_lowering(_linear, _lower)
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
