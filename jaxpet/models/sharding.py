"""Models whose data are spread over a mesh of devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Array

from jaxpet._checks import check_array
from jaxpet.models.base import AnyModel, Model, check_is_whole
from jaxpet.models.placement import Index, Placement, with_rank
from jaxpet.models.sharded_operator import Layout, ShardedOperator
from jaxpet.operators.base import Shape
from jaxpet.physics.terms import PerBin, Term, check_broadcasts, checked


def shard(
    model: AnyModel,
    mesh: Mesh | None = None,
    axis: str | tuple[str, ...] | None = None,
    *,
    factors: PerBin | None = None,
    background: PerBin | None = None,
    own_events: bool = False,
) -> AnyModel:
    """The same model, with its views or events dealt out to devices. Every solver takes it.

    Solvers still take counts in their usual shape, and each process reads only its share of a memory-mapped
    array. Pass `model.place(counts)` to send them once for many runs. What the model returns for each bin
    is in that same layout, and `model.collect` undoes it. Images are whole on every device.

    Args:
        model: An `EmissionModel` or a `ListModeModel`.
        mesh: By default all devices, of all processes.
        axis: The axes of the mesh to spread the data over, by default all. Others may hold replicates.
        factors, background: In place of the model's own, for arrays too large to load whole.
        own_events: Whether each process passes only its own events, with the sensitivity and the total
            background of the whole scan. Subsets are then drawn from each process's list.

    Example:
        >>> image = osem(shard(model), counts, subsets=34).image
    """
    check_is_whole(model)
    mesh, axes = _checked_mesh(mesh, axis)
    if model.placement.is_list:
        layout = Layout.of_events(model.operator, mesh, axes, own_events)
    elif own_events:
        raise ValueError("`own_events` is for list mode. For a sinogram, pass memory-mapped arrays.")
    else:
        layout = Layout.of_views(model.operator, mesh, axes)
    operator = ShardedOperator.of(model.operator, layout)

    def placed(name: str, own: PerBin, given: PerBin | None) -> PerBin:
        values = own if given is None else given
        check_broadcasts(name, values, model.operator.out_shape)
        if isinstance(values, Term) and not model.placement.is_list:
            return values
        # With an entry for each view, even one number can be 0 in the padding.
        values = layout.place(with_rank(values, len(operator.out_shape)))
        return values if given is None else checked(name, values, operator.out_shape)

    terms = placed("factors", model.factors, factors), placed("background", model.background, background)
    return model.placed(Sharded(model.placement.is_list), operator, *terms)


def sharded_like(model: AnyModel, other: Model) -> AnyModel:
    """`model` on the devices of `other`, if that is sharded."""
    if not isinstance(other.operator, ShardedOperator):
        return model
    return shard(model, other.operator.layout.mesh, other.operator.layout.axes)


class Sharded(Placement):
    """In the layout of a `ShardedOperator`. Its padding has no factor, no background and no counts."""

    def views(self, operator: ShardedOperator) -> int:
        return operator.layout.total

    def data_shape(self, operator: ShardedOperator) -> Shape:
        return operator.shape_with(operator.layout.given)

    def place(self, operator: ShardedOperator, data: Any) -> Array:
        check_array("data", data)
        layout, data = operator.layout, with_rank(data, len(operator.out_shape))
        if (views := data.shape[layout.view_axis]) not in (1, layout.given, layout.places):
            raise ValueError(
                f"Data of shape {data.shape} have {views} views or events, but the model has {layout.given}. "
                "Check that they belong to the same geometry."
            )
        return layout.place(data)

    def collect(self, operator: ShardedOperator, data: Array) -> Array:
        return operator.layout.collect(self.place(operator, data))

    def subset(self, operator: ShardedOperator, index: Index, count: int) -> ShardedOperator:
        return operator.subset(index, count)

    def subset_of(self, operator: ShardedOperator, data: PerBin, index: Index, count: int) -> Array:
        if isinstance(data, Term):
            return operator.subset_of_term(data, index, count)
        return operator.subset_of(self.place(operator, data), index, count)


def _checked_mesh(mesh: Mesh | None, axis: str | tuple[str, ...] | None) -> tuple[Mesh, tuple[str, ...]]:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` is a {type(mesh).__name__}. Use `jax.sharding.Mesh(devices, 'views')`.")
    devices, names = (
        (np.array(jax.devices()), ("views",)) if mesh is None else (mesh.devices, mesh.axis_names)
    )
    axes = names if axis is None else (axis,) if isinstance(axis, str) else tuple(axis)
    if not axes or not set(axes) <= set(names):
        raise ValueError(f"`axis` is {axis!r}, but the mesh has the axes {names}. Name one of those.")
    # The solvers leave it to the compiler to spread their work on bins.
    return Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names)), tuple(axes)
