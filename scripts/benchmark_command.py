"""`jaxpet reconstruct` on a Discovery MI's whole TOF sinogram, and the same corrections for events.

One OSEM pass with normalisation, attenuation, randoms and scatter; the same without scatter; and one pass
over 40 million events. Each has a process of its own. The files need 5 GB in the temporary folder.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxpet as jp
from jaxpet import physics, pipeline
from jaxpet.io.interfile import data_path
from jaxpet.physics.scatter.simulation import scatter_table
from jaxpet.physics.scatter.term import Scatter

TOF = jp.TOF(29, 25.37, jp.TOF.from_picoseconds(1, 1, 385).fwhm_mm)
WINDOW = physics.EnergyWindow(425, 650, 0.094)
RINGS, SUBSETS, RADIUS_MM, WATER_MU = 36, 34, 130.0, 0.0096
TRUES_IN_A_BIN, RANDOMS_IN_A_BIN, EVENTS = 0.05, 0.025, 40e6
# A cylinder on the axis looks the same after a turn by one block, so only that many views are drawn.
BLOCK = 16


def layout(rings: int) -> tuple[jp.SinogramGeometry, jp.ImageGrid]:
    scanner = jp.scanners.discovery_mi()
    if rings < RINGS:
        z = np.array(scanner.ring_z_mm[:rings])
        scanner = dataclasses.replace(
            scanner, ring_z_mm=tuple((z - z.mean()).tolist()), crystals_per_block=None, name=""
        )
    grid = jp.ImageGrid((2 * rings - 1, 215, 215), 2.78)
    return jp.SinogramGeometry(scanner, 415, tof=TOF), grid


def cylinder(grid: jp.ImageGrid, radius_mm: float = RADIUS_MM) -> np.ndarray:
    _, y, x = np.meshgrid(*grid.axes_mm(), indexing="ij")
    return (np.hypot(y, x) < radius_mm).astype(np.float32)


def simulate(folder: Path, rings: int) -> None:
    """The files of a scan of a cylinder of water with an activity of 1."""
    (geometry, grid), rng, views = layout(rings), np.random.default_rng(0), np.arange(BLOCK)
    lines, turns, body = geometry.with_tof(None), geometry.views // BLOCK, cylinder(grid)
    efficiencies = np.tile(rng.uniform(0.8, 1.2, (rings, BLOCK)), 2 * turns)
    pairs = np.asarray(physics.pairs_per_bin(lines, efficiencies))
    survival = np.exp(-np.asarray(jp.projector(lines, grid).take_views(views)(WATER_MU * body)))
    mean = survival * np.asarray(jp.projector(geometry, grid).take_views(views)(body))
    scale = TRUES_IN_A_BIN / mean.mean(dtype=float)
    table = scatter_table(body, WATER_MU * body, grid, geometry, WINDOW, grid, 1.0)
    mean += np.asarray(Scatter(table, geometry).on_views(views))
    counts = np.array(
        [rng.poisson(pairs[:, views] * (scale * part + RANDOMS_IN_A_BIN)).astype("u1") for part in mean]
    )
    del mean

    jp.io.write_sinogram(folder / "prompts.hs", np.broadcast_to(np.uint8(0), geometry.shape), geometry)
    with data_path(folder / "prompts.hs").open("r+b") as file:
        for part in counts:
            file.write(np.tile(part, (1, turns, 1)).data)
    delayed = rng.poisson(TOF.bins * RANDOMS_IN_A_BIN * pairs[:, views]).astype(np.uint8)
    jp.io.write_sinogram(folder / "delayed.hs", np.tile(delayed, (1, turns, 1)), lines)
    jp.io.write_sinogram(folder / "norm.hs", np.float32(scale) * pairs, lines)
    jp.io.write_image(folder / "mu.hv", np.float32(10 * WATER_MU) * body, grid)

    share = EVENTS * (rings / RINGS) ** 2 / (turns * counts.sum(dtype=float))
    tof_bin, *prompts = events_of(counts, share * turns, geometry, rng)
    _, *delayed = events_of(delayed[None], share * turns, geometry, rng)
    np.savez(folder / "events.npz", prompts=prompts, tof_bin=tof_bin, delayed=delayed, share=share)


def events_of(
    counts: np.ndarray, copies: float, geometry: jp.SinogramGeometry, rng: np.random.Generator
) -> tuple:
    """The TOF bins and crystals of about `copies` events for each count, each turned by whole blocks."""
    filled = np.flatnonzero(counts)
    bins = np.repeat(filled, rng.poisson(copies * counts.ravel()[filled]))
    tof_bin, plane, view, radial = np.unravel_index(rng.permutation(bins), counts.shape)
    view += BLOCK * rng.integers(geometry.views // BLOCK, size=len(view))
    start, end = (
        (ring.astype(int)[plane] * geometry.scanner.crystals_per_ring + crystal[view, 0, radial]).astype(
            np.int32
        )
        for ring, crystal in zip(geometry.ring_pairs(), geometry.crystal_pairs(), strict=True)
    )
    return tof_bin.astype(np.int8), start, end


def reconstruct_events(folder: Path, rings: int) -> None:
    """As the command does once it has read a list. No list-mode format with TOF is quick to write."""
    (geometry, grid), stored, began = layout(rings), np.load(folder / "events.npz"), time.perf_counter()
    events = jp.io.Events(*stored["prompts"], tof_bin=stored["tof_bin"], tof=TOF)
    model = pipeline.corrected_model(
        events,
        geometry,
        grid,
        mu=jp.io.read_attenuation(folder / "mu.hv").values,
        normalisation=jp.io.read_sinogram(folder / "norm.hs").values,
        factors=float(stored["share"]),
        delayed=jp.io.Events(*stored["delayed"]),
        scatter=WINDOW,
    )
    corrected = time.perf_counter()
    image = np.asarray(pipeline.solve(model, events.counts, grid, subsets=SUBSETS, iterations=1).image)
    seconds = {"corrections": corrected - began, "solver": time.perf_counter() - corrected}
    jp.io.write_image(folder / "events.hv", image, grid)
    (folder / "events.json").write_text(json.dumps({"seconds": seconds}))
    print(f"prompts   {len(events):,} events")


def peak_gb(folder: Path, *arguments: object) -> float:
    """Run Python in a new process, and return the most memory that it held."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def summary(folder: Path, name: str, peak: float) -> dict[str, float]:
    seconds = json.loads((folder / f"{name}.json").read_text())["seconds"]
    image = jp.io.read_image(folder / f"{name}.hv")
    mean = image.values[cylinder(image.grid, 0.8 * RADIUS_MM) > 0].mean()
    print(
        f"==> {name}: corrections {seconds['corrections']:.0f} s, pass {seconds['solver']:.0f} s, "
        f"peak {peak:.2f} GB, mean activity {mean:.3f} for a true 1",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rings", type=int, default=RINGS, help="Fewer make a smaller scan, with fewer events."
    )
    parser.add_argument("--runs", nargs="+", default=(runs := ["scatter", "plain", "events"]), choices=runs)
    parser.add_argument("--step", choices=["simulate", "reconstruct_events"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        return globals()[options.step](Path(), options.rings)

    command = "-m jaxpet reconstruct prompts.hs --norm norm.hs --attenuation mu.hv"
    command += f" --delayed delayed.hs --like mu.hv --subsets {SUBSETS} --iterations 1"
    scatter = f"--scatter --energy-window-kev {WINDOW.low_kev},{WINDOW.high_kev}"
    scatter += f" --energy-resolution {WINDOW.resolution}"
    step = [Path(__file__).resolve(), "--rings", options.rings, "--step"]
    arguments = {
        "scatter": f"{command} {scatter} -o scatter.hv".split(),
        "plain": f"{command} -o plain.hv".split(),
        "events": [*step, "reconstruct_events"],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peak_gb(folder, *step, "simulate")
        seconds = {run: summary(folder, run, peak_gb(folder, *arguments[run])) for run in options.runs}
    if {"scatter", "plain"} <= seconds.keys():
        full, plain = seconds["scatter"], seconds["plain"]
        print(
            f"A pass with scatter takes {full['solver'] / plain['solver']:.2f} times as long as one without."
        )
        passes = (full["corrections"] - plain["corrections"]) / plain["solver"]
        print(f"Estimating the scatter takes as long as {passes:.2f} passes without it.")


if __name__ == "__main__":
    main()
