"""Compare the estimated randoms and scatter with the labelled events of a scan that GATE simulated.

The folder holds a TOF scan of a water phantom (`prompts.root`, `delayed.root`), its map and each prompt's
kind (`truth.npz`), a scan of active air (`norm.npz`) and `crystals.csv`. Reading it needs `uproot`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import uproot  # pyright: ignore[reportMissingImports]
from scipy.spatial import KDTree

import jaxpet as jp
from jaxpet.geometry import Events
from jaxpet.geometry.tof import MM_PER_PS
from jaxpet.geometry.views import offsets_from_axis
from jaxpet.physics.terms import Term, on_views

RINGS, CRYSTALS, BLOCK = 40, 192, (10, 8)
WINDOW_NS, DELAY_NS, TIMING_PS = 4.0, 100.0, 250.0
TOF = jp.TOF.from_picoseconds(25, 1000 * WINDOW_NS / 25, TIMING_PS)
SOURCE_RADIUS_MM = 120.0
# Lines further out only graze the normalisation's source.
NORMALISED_MM = 110.0
RADIAL_BIN_MM = 10.0
SCATTERED, RANDOM = (1, 2), (3,)


def read_scanner(folder: Path) -> jp.Scanner:
    xyz = np.genfromtxt(folder / "crystals.csv", delimiter=",", skip_header=1)[:, 1:]
    return jp.Scanner.from_crystals(
        xyz[:, ::-1].reshape(RINGS, CRYSTALS, 3),
        min_distance_mm=150.0,
        coincidence_window_ns=WINDOW_NS,
        energy_window_kev=(435.0, 600.0),
        energy_resolution=0.11,
    )


def read_events(path: Path, tree: str, scanner: jp.Scanner, delay_ns: float = 0.0) -> Events:
    file: Any = uproot.open(path)
    columns = file[tree].arrays(filter_name=["PostPosition*", "GlobalTime*"], library="np")
    crystals = KDTree(scanner.crystals_mm().reshape(-1, 3))
    start, end = (
        crystals.query(np.stack([columns[f"PostPosition{side}_{axis}"] for axis in "ZYX"], axis=1))[1]
        for side in "12"
    )
    later_ps = 1000 * (columns["GlobalTime2"] - columns["GlobalTime1"] - delay_ns)
    return Events(np.asarray(start), np.asarray(end), tof=TOF, tof_mm=-later_ps * MM_PER_PS)


def rough_normalisation(folder: Path, lines: jp.SinogramGeometry) -> np.ndarray:
    """A cylinder's sensitivity, times factors for ring difference, offset and each place in a block."""
    scan = np.load(folder / "norm.npz")
    counts = jp.listmode.histogram(Events(scan["crystal1"], scan["crystal2"]), lines)
    (start, end), (start_z, end_z) = lines.transaxial_endpoints(), lines.axial_endpoints()
    offset = np.abs(offsets_from_axis(start, end))[None]
    secant = np.float32(np.hypot(1, (end_z - start_z)[:, None, None] / np.linalg.norm(end - start, axis=-1)))
    normalisation = np.asarray(jp.physics.pairs_per_bin(lines)) / secant**4
    is_used = offset < NORMALISED_MM
    source = np.float32(is_used * 2 * np.sqrt(np.maximum(SOURCE_RADIUS_MM**2 - offset**2, 0))) * secant

    rings = np.array(lines.ring_pairs(), int)[:, :, None, None]
    columns = np.array(lines.crystal_pairs())[:, None, :, 0] % BLOCK[1]
    by_plane = [np.abs(rings[0] - rings[1]), *(rings % BLOCK[0])]
    by_line = [(np.minimum(offset, NORMALISED_MM - 1) // RADIAL_BIN_MM).astype(int), *columns]
    for classes, axes in 2 * [*((each, (1, 2)) for each in by_plane), *((each, 0) for each in by_line)]:
        seen, expected = (
            np.bincount(classes.ravel(), values.sum(axis=axes, dtype=float).ravel())
            for values in (counts * is_used, normalisation * source)
        )
        normalisation *= np.float32(seen / expected)[classes]
    return normalisation


def compare(name: str, estimate: Term, labelled: Events, geometry: jp.SinogramGeometry) -> None:
    bins = jp.listmode.bins_of_events(labelled, geometry)
    tof_bin, _, view, radial = np.unravel_index(bins[bins >= 0], geometry.shape)
    by_view = [np.asarray(on_views(estimate, np.array([each])).sum(axis=1)) for each in range(geometry.views)]
    found = np.broadcast_to(np.concatenate(by_view, axis=1), (TOF.bins, *geometry.shape[2:])).astype(float)
    offset = np.abs(offsets_from_axis(*geometry.transaxial_endpoints()) / RADIAL_BIN_MM).astype(int)
    profiles = {
        "radial": (np.bincount(offset.ravel(), found.sum(axis=0).ravel()), offset[view, radial]),
        "TOF": (found.sum(axis=(1, 2)), tof_bin),
    }
    print(
        f"{name}: {found.sum():,.0f} for {len(labelled):,} labelled ({found.sum() / len(labelled) - 1:+.2%})"
    )
    for axis, (profile, place) in profiles.items():
        truth = np.bincount(place, minlength=len(profile))
        print(f"  {axis} profile: within {np.abs(profile - truth).max() / truth.max():.1%} of the peak")
        print("    estimated", *profile.round().astype(int))
        print("    labelled ", *truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    scanner, truth = read_scanner(folder), np.load(folder / "truth.npz")
    geometry = jp.SinogramGeometry.of_all_pairs(scanner, TOF)
    prompts = read_events(folder / "prompts.root", "Coincidences", scanner)
    delayed = read_events(folder / "delayed.root", "Delayed", scanner, DELAY_NS)
    normalisation, mu = rough_normalisation(folder, geometry.with_tof(None)), truth["mu"].T

    started = time.process_time()
    terms = jp.pipeline.scan_terms(
        prompts,
        geometry,
        jp.ImageGrid(mu.shape, 2.0),
        mu=mu,
        normalisation=normalisation,
        delayed=delayed,
        scatter=jp.physics.EnergyWindow.of(scanner),
    )
    assert isinstance(terms.randoms, Term) and terms.scatter_estimate is not None
    scale = terms.scatter_estimate.scale
    print(f"{time.process_time() - started:.0f} CPU-seconds; scale {scale.min():.2f} to {scale.max():.2f}")
    compare("Randoms", terms.randoms, prompts[np.isin(truth["label"], RANDOM)], geometry)
    compare("Scatter", terms.scatter_estimate.term, prompts[np.isin(truth["label"], SCATTERED)], geometry)


if __name__ == "__main__":
    main()
