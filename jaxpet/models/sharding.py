"""Models whose data are spread over a mesh of devices."""

import dataclasses
from typing import Any, Self, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Array, ArrayLike, Int

from jaxpet._checks import check_array
from jaxpet.models.base import Model, check_broadcasts, per_bin
from jaxpet.models.emission import EmissionModel
from jaxpet.models.listmode import ListModeModel
from jaxpet.models.shares import Layout, ShardedOperator
from jaxpet.operators.base import Shape

AnyModel = TypeVar("AnyModel", bound=Model)


def shard(
    model: AnyModel,
    mesh: Mesh | None = None,
    axis: str | tuple[str, ...] | None = None,
    *,
    factors: ArrayLike | None = None,
    background: ArrayLike | None = None,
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
    if isinstance(model, Sharded):
        raise ValueError("`model` is sharded already. Shard the model that it was made from.")
    if type(model) not in (EmissionModel, ListModeModel):
        raise TypeError(f"`model` is a {type(model).__name__}. Give an `EmissionModel` or a `ListModeModel`.")
    mesh, axes = _checked_mesh(mesh, axis)
    if isinstance(model, ListModeModel):
        kind, layout = ShardedListModeModel, Layout.of_events(model.operator, mesh, axes, own_events)
    elif own_events:
        raise ValueError("`own_events` is for list mode. For a sinogram, pass memory-mapped arrays.")
    else:
        kind, layout = ShardedEmissionModel, Layout.of_views(model.operator, mesh, axes)

    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    fields["operator"] = operator = ShardedOperator.of(model.operator, layout)
    for name, given in (("factors", factors), ("background", background)):
        values = fields[name] if given is None else given
        check_broadcasts(name, values, model.operator.out_shape)
        # With an entry for each view, even one number can be 0 in the padding.
        placed = layout.place(_with_rank(values, len(operator.out_shape)))
        fields[name] = placed if given is None else per_bin(name, placed, operator.out_shape)
    return cast(AnyModel, kind(fields))


def sharded_like(model: AnyModel, other: Model) -> AnyModel:
    """`model` on the devices of `other`, if that is sharded."""
    if not isinstance(other, Sharded):
        return model
    return shard(model, other.sharded.layout.mesh, other.sharded.layout.axes)


class Sharded(Model):
    """A model on a `ShardedOperator`. Its padding has no factor, no background and no counts."""

    def __init__(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def sharded(self) -> ShardedOperator:
        return cast(ShardedOperator, self.operator)

    @property
    def views(self) -> int:
        return self.sharded.layout.total

    @property
    def data_shape(self) -> Shape:
        return self.sharded.shape_with(self.sharded.layout.given)

    def place(self, data: Any) -> Array:
        check_array("data", data)
        layout, data = self.sharded.layout, _with_rank(data, len(self.data_shape))
        if (views := data.shape[layout.view_axis]) not in (1, layout.given, layout.places):
            raise ValueError(
                f"Data of shape {data.shape} have {views} views or events, but the model has {layout.given}. "
                "Check that they belong to the same geometry."
            )
        return layout.place(data)

    def collect(self, data: Array) -> Array:
        return self.sharded.layout.collect(self.place(data))

    def subset(self, index: int | Int[Array, ""], count: int) -> Self:
        parts = (self.subset_of(self.factors, index, count), self.subset_of(self.background, index, count))
        return eqx.tree_at(
            lambda model: (model.operator, model.factors, model.background),
            self,
            (self.sharded.subset(index, count), *parts),
        )

    def subset_of(self, data: ArrayLike, index: int | Int[Array, ""], count: int) -> Array:
        return self.sharded.subset_of(self.place(data), index, count)


class ShardedEmissionModel(EmissionModel, Sharded):
    def __init__(self, fields: dict[str, Any]) -> None:
        Sharded.__init__(self, fields)


class ShardedListModeModel(ListModeModel, Sharded):
    def __init__(self, fields: dict[str, Any]) -> None:
        Sharded.__init__(self, fields)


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


def _with_rank(values: Any, rank: int) -> Any:
    """Add leading axes, without moving or reading an array."""
    values = values if isinstance(values, jax.Array) else np.asarray(values)
    return values if values.ndim >= rank else values[(None,) * (rank - values.ndim)]
