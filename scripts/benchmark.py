"""Time jaxpet beside parallelproj-core, check that they agree, and print a Markdown table.

    python scripts/benchmark.py                    every row; about 20 minutes on 2 cores
    python scripts/benchmark.py sinogram-dmi em    the rows whose names begin like this

Each row runs in a fresh process, on JAX's default device. Run it on a quiet machine.
"""

import argparse
import concurrent.futures
import functools
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator

import jax
from benchmarks import projections, reconstructions
from benchmarks.cases import CASES
from benchmarks.timing import Row

HAS_PEER = importlib.util.find_spec("parallelproj_core") is not None
COLUMNS = [
    "Work",
    "jaxpet (s)",
    "Peer (s)",
    "Ratio",
    "Set-up (s)",
    "Compile (s)",
    "Peak (GB)",
    "Difference (noise, points)",
    "Over floor (memory, arithmetic)",
]
# The differences allowed from the peer, for the rows whose names begin like this.
LIMITS = {
    "sinogram": (1e-3, 2e-2),
    "tof": (1e-3, 2e-2),
    "events": (5e-3, 2e-2),
    "osem": (1e-2,),
    "em": (1e-2,),
}


def benchmarks(peer_subsets: int | None) -> dict[str, Callable[..., Iterator[Row]]]:
    rows = {f"sinogram-{name}": (projections.sinogram, case, False) for name, case in CASES.items()}
    rows |= {f"tof-{name}": (projections.sinogram, CASES[name], True) for name in ("dmi", "brain")}
    for name in ("dmi", "mmr", "brain"):
        rows[f"osem-{name}"] = (reconstructions.osem_pass, CASES[name], peer_subsets)
    rows |= {f"em-2d-{count}": (reconstructions.em_2d, count) for count in (1, 64)}
    for name in ("dmi", "brain"):
        for kind, tof in (("plain", False), ("tof", True)):
            for millions in (1, 10):
                rows[f"events-{millions}M-{kind}-{name}"] = (
                    projections.list_mode,
                    CASES[name],
                    tof,
                    millions * 10**6,
                )
    return {name: functools.partial(*row) for name, row in rows.items()}


def measure(name: str, peer_subsets: int | None, rounds: int) -> list[Row]:
    peer_class = importlib.import_module("benchmarks.peer").Peer if HAS_PEER else None
    return list(benchmarks(peer_subsets)[name](peer_class, rounds))


def cells(name: str, row: Row) -> list[str]:
    ratio = row.peer_seconds and row.peer_seconds / row.seconds
    numbers = (row.seconds, row.peer_seconds, ratio, row.set_up_seconds, row.compile_seconds, row.peak_gb)
    formats = (".3g", ".3g", ".1f", ".1f", ".1f", ".1f")
    return [
        f"{name}: {row.work}",
        *(
            "" if number is None else format(number, spec)
            for number, spec in zip(numbers, formats, strict=True)
        ),
        ", ".join(f"{value:.1e}" for value in row.differences),
        ", ".join(f"{value:.1f}" for value in row.over_floors),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[""], help="beginnings of the rows' names")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes (default 3)")
    parser.add_argument("--whole-pass", action="store_true", help="time the peer on every subset, not on two")
    options = parser.parse_args()
    peer_subsets = None if options.whole_pass else 2
    names = [name for name in benchmarks(peer_subsets) if name.startswith(tuple(options.names))]
    if not names:
        parser.error(f"no row begins like that. The rows are {', '.join(benchmarks(peer_subsets))}.")
    if not HAS_PEER:
        print("No peer: `pip install '.[benchmark]'` adds it, on Python 3.12 or newer.")

    disagreeing, spawn = [], multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        print(f"JAX {jax.__version__} on {pool.submit(_device).result()}, {os.cpu_count()} cores\n")
        print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
        for name in names:
            for row in pool.submit(measure, name, peer_subsets, options.rounds).result():
                print("|", " | ".join(cells(name, row)), "|", flush=True)
                limits = LIMITS[name.split("-")[0]]
                if not all(value <= limit for value, limit in zip(row.differences, limits, strict=False)):
                    disagreeing.append(name)
    if disagreeing:
        sys.exit(f"These differ from the peer by more than the limit: {', '.join(disagreeing)}.")


def _device() -> str:
    # Asked in a worker, since a process that touches a GPU takes most of its memory.
    return jax.devices()[0].device_kind


if __name__ == "__main__":
    main()
