"""An operator whose views are dealt out to devices, and the layout of its data."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxpet._checks import as_array, device_dtype, is_sharded, is_traced
from jaxpet._module import Module
from jaxpet.models.placement import without_padding
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.physics.terms import Term


class Layout(Module):
    """Each device holds a run of consecutive views, so `index::count` takes equally many from all of them.

    Runs have one length, and the last ones end in padding. Events lie in their operator's own order. They
    always have padding, so that the length of an array tells which order it is in.

    Attributes:
        sources: For each place, the view that it holds, or -1 for padding. `None` for views in their order.
        given: How many views this process was given. `total` counts those of all processes.
    """

    sources: Int[Array, " place"] | None
    mesh: Mesh = eqx.field(static=True)
    axes: tuple[str, ...] = eqx.field(static=True)
    view_axis: int = eqx.field(static=True)
    run: int = eqx.field(static=True)
    given: int = eqx.field(static=True)
    total: int = eqx.field(static=True)

    @classmethod
    def of_views(cls, operator: LinearOperator, mesh: Mesh, axes: tuple[str, ...]) -> "Layout":
        views = operator.out_shape[operator.view_axis]
        return cls(None, mesh, axes, operator.view_axis, -(-views // _size(mesh, axes)), views, views)

    @classmethod
    def of_events(cls, operator: LinearOperator, mesh: Mesh, axes: tuple[str, ...], own: bool) -> "Layout":
        """With `own`, each process fills the runs of its own devices with its own events."""
        (events,), devices = operator.out_shape, _size(mesh, axes)
        sharding, runs, counts = NamedSharding(mesh, PartitionSpec(axes)), devices, [events]
        if own:
            runs = len(set(_local_runs(sharding, devices).values()))
            if runs * jax.process_count() != devices:
                raise ValueError("`own_events` needs each process to have as many of the shares to itself.")
            counts = multihost_utils.process_allgather(np.int32(events)).ravel().tolist()
        if min(counts) == 0:
            raise ValueError("There are no events to shard. Give each process at least one.")
        run = max(counts) // runs + 1
        with jax.ensure_compile_time_eval():
            order = operator.view_at(jnp.arange(events, dtype=jnp.int32))
            if is_traced(order):
                sources = jnp.pad(order, (0, runs * run - events), constant_values=-1)
            else:
                order = np.pad(np.asarray(order), (0, runs * run - events), constant_values=-1)
                sources = jax.make_array_from_process_local_data(sharding, order, (devices * run,))
        return cls(sources, mesh, axes, -1, run, events, sum(counts))

    @property
    def devices(self) -> int:
        return _size(self.mesh, self.axes)

    @property
    def places(self) -> int:
        return self.devices * self.run

    def of_subset(self, count: int) -> "Layout":
        run = math.ceil(self.run / count)
        return Layout(None, self.mesh, self.axes, self.view_axis, run, self.devices * run, self.devices * run)

    def spec(self, rank: int) -> PartitionSpec:
        return PartitionSpec(*(None,) * (rank + self.view_axis), self.axes)

    @property
    def by_device(self) -> PartitionSpec:
        """For arrays whose first axis counts the devices."""
        return PartitionSpec(self.axes)

    def on_each(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Run `function` on each device's share. Other axes of the mesh stay free, for replicates."""
        # Without the check, a user's operator need not mark its loop carries as varying.
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.axes),
            check_vma=False,
        )

    def place(self, data: Any) -> Array:
        """Send each device its views, with zeros as padding. A process reads only its own."""
        shape, length = list(data.shape), data.shape[self.view_axis]
        shape[self.view_axis] = self.places
        sharding, is_laid_out = NamedSharding(self.mesh, self.spec(len(shape))), length == self.places
        if is_traced(data) or is_sharded(data) or (is_traced(self) and not is_laid_out):
            data = as_array(data)
            return jax.lax.with_sharding_constraint(data if is_laid_out else self._laid_out(data), sharding)
        data, after = np.asarray(data), (slice(None),) * (-1 - self.view_axis)
        sources = {} if is_laid_out else self._local_sources()

        def share(index: tuple[slice, ...] | None) -> np.ndarray:
            first = 0 if index is None else index[self.view_axis].start or 0
            if is_laid_out:
                return data[(..., slice(first, first + self.run), *after)].astype(device_dtype(data.dtype))
            views = sources[first // self.run]
            part = data[(..., views.clip(0, length - 1), *after)].astype(device_dtype(data.dtype), "C")
            part[(..., views < 0, *after)] = 0
            return part

        with jax.ensure_compile_time_eval():
            return jax.make_array_from_callback(tuple(shape), sharding, share)

    def collect(self, data: Array) -> Array:
        """The inverse of `place`."""
        if self.sources is None:
            return jax.lax.slice_in_dim(data, 0, self.given, axis=data.ndim + self.view_axis)
        self._check_is_whole()
        blank = jnp.zeros((*data.shape[:-1], self.given), data.dtype)
        return blank.at[..., self.sources].set(data, mode="drop", wrap_negative_indices=False)

    def deal(self, operator: LinearOperator) -> "Shares":
        """Give each device the operator of its own views. Padding repeats the first one."""
        if is_traced(operator, self):
            views = self._sources().reshape(self.devices, self.run).clip(0)
            return jax.vmap(lambda views: Shares.of(operator.take_views(views), stack=False))(views)
        sharding = NamedSharding(self.mesh, self.by_device)
        with jax.ensure_compile_time_eval():
            sources = self._local_sources()
            shares = [
                jax.device_put(Shares.of(operator.take_views(jnp.asarray(sources[run].clip(0)))), device)
                for device, run in _local_runs(sharding, self.devices).items()
            ]
            return jax.tree.map(
                lambda *parts: jax.make_array_from_single_device_arrays(
                    (self.devices, *parts[0].shape[1:]), sharding, parts
                ),
                *shares,
            )

    def _laid_out(self, data: Array) -> Array:
        axis = self.view_axis
        if data.shape[axis] > 1 and self.sources is None:
            padding = [(0, 0)] * data.ndim
            padding[axis] = (0, self.places - self.given)
            return jnp.pad(data, padding)
        if data.shape[axis] > 1:
            self._check_is_whole()
            data = jnp.take(data, self._sources(), axis, mode="clip")
        return without_padding(data, self._sources() >= 0, axis)

    def _sources(self) -> Int[Array, " place"]:
        views = jnp.arange(self.places, dtype=jnp.int32)
        return jnp.where(views < self.given, views, -1) if self.sources is None else self.sources

    def _local_sources(self) -> dict[int, Int[np.ndarray, " run"]]:
        """Those of each run that this process may hold."""
        if self.sources is None:
            views = np.arange(self.places, dtype=np.int32).reshape(self.devices, self.run)
            return dict(enumerate(np.where(views < self.given, views, -1)))
        shards = self.sources.addressable_shards
        return {(shard.index[0].start or 0) // self.run: np.asarray(shard.data) for shard in shards}

    def _check_is_whole(self) -> None:
        if self.given != self.total:
            raise ValueError(
                "Each process has its own events, so their order is known only on the host. Call "
                "`model.place(counts)` outside `jit`, and read results from `addressable_shards`."
            )


class Shares(Module):
    """One operator for each device, as arrays whose first axis counts the devices."""

    arrays: Any
    rest: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    @classmethod
    def of(cls, operator: LinearOperator, stack: bool = True) -> "Shares":
        leaves, structure = jax.tree.flatten(operator)
        arrays, rest = eqx.partition(leaves, eqx.is_array)
        return cls(
            jax.tree.map(lambda array: array[None], arrays) if stack else arrays, tuple(rest), structure
        )

    def own(self) -> LinearOperator:
        """This device's operator, inside `Layout.on_each`."""
        arrays = jax.tree.map(lambda array: array[0], self.arrays)
        return jax.tree.unflatten(self.structure, eqx.combine(arrays, list(self.rest)))


class ShardedOperator(LinearOperator):
    """Every device holds the whole image. Projecting moves nothing, and back projecting adds their images."""

    shares: Shares
    layout: Layout
    inside: Bool[Array, "..."]
    image_shape: Shape = eqx.field(static=True)
    data_shape: Shape = eqx.field(static=True)

    @classmethod
    def of(cls, operator: LinearOperator, layout: Layout) -> "ShardedOperator":
        shapes = operator.in_shape, operator.out_shape
        return cls(layout.deal(operator), layout, operator.field_of_view(), *shapes)

    @property
    def in_shape(self) -> Shape:
        return self.image_shape

    @property
    def out_shape(self) -> Shape:
        return self.shape_with(self.layout.places)

    @property
    def view_axis(self) -> int:
        return self.layout.view_axis

    def shape_with(self, views: int) -> Shape:
        shape = list(self.data_shape)
        shape[self.view_axis] = views
        return tuple(shape)

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.inside

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        specs = (self.layout.by_device, PartitionSpec()), self.layout.spec(len(self.data_shape))
        return self.layout.on_each(lambda shares, x: shares.own().apply(x), *specs)(self.shares, x)

    def apply_adjoint(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self._summed(lambda operator, y: operator.apply_adjoint(y), y)

    def apply_adjoint_to_broadcast(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        shape = list(y.shape)
        shape[self.view_axis] = self.layout.places
        return self._summed(lambda own, y: own.apply_adjoint_to_broadcast(y), jnp.broadcast_to(y, shape))

    def subset(self, index: int | Int[Array, ""], count: int) -> "ShardedOperator":
        """The places `index::count`, each of which stays on its device."""

        def take(shares: Shares, views: Array) -> Shares:
            return Shares.of(shares.own().take_views(jnp.minimum(views, self.layout.run - 1)))

        spec = self.layout.by_device
        shares = self.layout.on_each(take, spec, spec)(self.shares, self._local_places(index, count))
        return dataclasses.replace(self, shares=shares, layout=self.layout.of_subset(count))

    def subset_of(self, data: Array, index: int | Int[Array, ""], count: int) -> Array:
        """The matching part of data in this layout, with zeros where a device has fewer views than others."""

        def take(data: Array, views: Array) -> Array:
            return jnp.take(data, views, self.view_axis, mode="fill", fill_value=0)

        spec = self.layout.spec(data.ndim)
        return self.layout.on_each(take, (spec, self.layout.by_device), spec)(
            data, self._local_places(index, count)
        )

    def subset_of_term(self, term: Term, index: int | Int[Array, ""], count: int) -> Array:
        """Likewise for a term, of which each device expands its own views."""
        layout = self.layout
        places = self._local_places(index, count).reshape(layout.devices, -1)
        views = places + layout.run * jnp.arange(layout.devices, dtype=jnp.int32)[:, None]
        arrays, rest = eqx.partition(term, eqx.is_array)

        def expand(arrays: Term, views: Array, exists: Array) -> Array:
            return without_padding(eqx.combine(arrays, rest).on_views(views), exists, self.view_axis)

        specs = (PartitionSpec(), layout.by_device, layout.by_device), layout.spec(len(self.data_shape))
        exists = (places < layout.run) & (views < layout.given)
        return layout.on_each(expand, *specs)(arrays, views.clip(0, layout.given - 1).ravel(), exists.ravel())

    def _local_places(self, index: int | Int[Array, ""], count: int) -> Int[Array, " place"]:
        """Where each device's run holds a subset's views. The last may lie beyond its end."""
        run, devices = self.layout.run, self.layout.devices
        firsts = (index - jnp.asarray(np.arange(devices) * run % count, jnp.int32)) % count
        return (firsts[:, None] + count * jnp.arange(math.ceil(run / count), dtype=jnp.int32)[None]).ravel()

    def _summed(self, back: Callable[[LinearOperator, Array], Array], y: Array) -> Array:
        def add(shares: Shares, y: Array) -> Array:
            return jax.lax.psum(back(shares.own(), y), self.layout.axes)

        specs = (self.layout.by_device, self.layout.spec(y.ndim)), PartitionSpec()
        return self.layout.on_each(add, *specs)(self.shares, y)


def _local_runs(sharding: NamedSharding, runs: int) -> dict[Any, int]:
    """Which run each of this process's devices holds."""
    places = sharding.addressable_devices_indices_map((runs,))
    return {device: place[0].start or 0 for device, place in places.items() if place is not None}


def _size(mesh: Mesh, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
