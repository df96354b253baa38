"""Forward and back projection of one subset of a sinogram, and of a list of events."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from benchmarks.cases import Case, probe_images
from benchmarks.timing import Rival, Row, compiled, difference, over_floors, peak_gb, side_by_side, timed

import jaxpet as jp
from jaxpet.operators.frozen import thaw


def sinogram(case: Case, tof: bool, peer_class: Any, rounds: int) -> Iterator[Row]:
    geometry, images = case.geometry(tof).subset(1, case.subsets), probe_images(case.grid)
    projector, set_up = timed(lambda: jp.projector(geometry, case.grid))
    image = jnp.asarray(images["noise"])
    forward, compile_forward = compiled(lambda A, x: A(x), projector, image)
    data = forward()
    back, compile_back = compiled(lambda A, y: A.T(y), projector, data)
    back().block_until_ready()
    peak, rivals, differences = peak_gb(), (None, None), ()
    if peer_class:
        # With TOF the peer takes a quarter of the views, which cost it the same each.
        stride = 4 if tof else 1
        peer = peer_class.of_sinogram(geometry.subset(0, stride), case.grid)
        exact = dataclasses.replace(peer, sigmas=5.0, tabulated=tof)
        differences = tuple(
            difference(peer.data(np.asarray(projector(x)[..., ::stride, :])), exact.forward(peer.image(x)))
            for x in images.values()
        )
        share = peer.start.shape[0] / geometry.shape[-2]
        inputs = {
            "forward": peer.image(images["noise"]),
            "back": peer.data(np.asarray(data[..., ::stride, :])),
        }
        rivals = [Rival(_variants(peer, name, values), share) for name, values in inputs.items()]
    tables = thaw(projector.tables)
    per_line = 2 * max(case.grid.shape[1:]) * case.grid.shape[0] + int((tables.to_planes.weight != 0).sum())
    if tof:
        per_line += tables.nodes.fractions.size * case.tof.bins * geometry.planes
    work = (image.nbytes + data.nbytes, per_line * tables.lines.low.size)
    for name, run, rival, compiling in zip(
        ("forward", "back"), (forward, back), rivals, (compile_forward, compile_back), strict=True
    ):
        seconds, peer_seconds = side_by_side(run, rival, rounds)
        yield Row(
            name, seconds, peer_seconds, set_up, compiling, peak, differences, over_floors(seconds, *work)
        )


def list_mode(case: Case, tof: bool, count: int, peer_class: Any, rounds: int) -> Iterator[Row]:
    events, images = case.events(count, tof), probe_images(case.grid)
    jp.projector(events[: 2**18], case.grid)  # Compiles the ordering.
    projector, ordering = timed(lambda: jp.projector(events, case.grid))
    image = jnp.asarray(images["noise"])
    pair, compiling = compiled(lambda A, x: A.T(jnp.sqrt(A(x))), projector, image)
    pair().block_until_ready()
    peak, rival, peer_ordering, differences = peak_gb(), None, None, ()
    if peer_class:
        (peer, _), peer_ordering = timed(peer_class.of_events(events, case.grid).sorted)
        sample = dataclasses.replace(peer_class.of_events(events[: 10**5], case.grid), sigmas=5.0)
        differences = tuple(
            difference(projector(x)[: 10**5], sample.forward(peer.image(x))) for x in images.values()
        )
        rival = Rival(_variants(peer, "pair", peer.image(images["noise"])))
    seconds, peer_seconds = side_by_side(pair, rival, rounds)
    steps = max(case.grid.shape) if not tof else 7 * case.tof.sigma_mm / case.grid.voxel_mm[-1]
    work = (2 * (image.nbytes + thaw(projector.lines.rows)[:count].nbytes), 8 * steps * count)
    yield Row(
        "forward + back",
        seconds,
        peer_seconds,
        None,
        compiling,
        peak,
        differences,
        over_floors(seconds, *work),
    )
    yield Row("ordering, once", ordering, peer_ordering)


def _variants(peer: Any, method: str, values: np.ndarray) -> list:
    """The peer's plain and tabulated TOF kernels."""
    peers = [peer] if peer.tof is None else [peer, dataclasses.replace(peer, tabulated=True)]
    return [functools.partial(getattr(variant, method), values) for variant in peers]
