"""Timing side by side, and the least time that this device could take."""

import functools
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rival(NamedTuple):
    """Ways for a peer to do `share` of the work. The fastest counts."""

    runs: list[Callable[[], Any]]
    share: float = 1.0


class Row(NamedTuple):
    work: str
    seconds: float
    peer_seconds: float | None = None
    set_up_seconds: float | None = None
    compile_seconds: float | None = None
    peak_gb: float | None = None
    differences: tuple[float, ...] = ()
    over_floors: tuple[float, ...] = ()


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - start


def compiled(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[[], Any], float]:
    """The call, ready to run, and the time that tracing and compiling it took."""
    program, seconds = timed(lambda: jax.jit(function).lower(*arguments).compile())
    return functools.partial(program, *arguments), seconds


def side_by_side(ours: Callable[[], Any], rival: Rival | None, rounds: int) -> tuple[float, float | None]:
    """Median seconds for each, taking turns. Ours repeats until its turn has lasted 2 s."""
    mine, theirs = [], [[] for _ in (rival.runs if rival else ())]
    for _ in range(rounds):
        turn = [timed(ours)[1]]
        while sum(turn) < 2:
            turn.append(timed(ours)[1])
        mine += turn
        for run, times in zip(rival.runs if rival else (), theirs, strict=True):
            times.append(timed(run)[1])
    return statistics.median(mine), rival and min(map(statistics.median, theirs)) / rival.share


def peak_gb() -> float:
    """The most memory that the device, or on a CPU this process, has held so far."""
    if statistics_of_device := jax.local_devices()[0].memory_stats():
        return statistics_of_device["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def difference(values: Any, reference: Any) -> float:
    """Relative L2."""
    values, reference = np.asarray(values, float), np.asarray(reference, float)
    return float(np.linalg.norm(values - reference) / np.linalg.norm(reference))


def over_floors(seconds: float, bytes_moved: float, multiply_adds: float) -> tuple[float, float]:
    """Time over that of streaming input and output once, and of as many multiply-adds in a matrix product."""
    bandwidth, rate = _device_rates()
    return seconds * bandwidth / bytes_moved, seconds * rate / multiply_adds


@functools.cache
def _device_rates() -> tuple[float, float]:
    size = 1024 if jax.default_backend() == "cpu" else 8192
    vector, matrix = jnp.ones(2**25), jnp.ones((size, size))
    stream, _ = compiled(lambda v: jax.lax.fori_loop(0, 10, lambda _, v: v * 0.5 + 1, v), vector)
    product, _ = compiled(lambda m: jnp.matmul(m, m, precision="highest"), matrix)
    best = [min(timed(run)[1] for _ in range(3)) for run in (stream, product)]
    return 20 * vector.nbytes / best[0], size**3 / best[1]
