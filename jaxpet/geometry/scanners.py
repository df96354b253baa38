"""Presets of clinical scanners."""

import dataclasses

from jaxpet.geometry.scanner import PROPERTIES, Scanner


def discovery_mi() -> Scanner:
    """The four-ring GE Discovery MI: 34 flat blocks of 16 crystals, and 36 rings with gaps between units.

    Its sinograms have 415 radial bins, and 29 TOF bins of 25.37 mm at 385 ps.
    """
    z = [5.31556 * ring + 2.8 * (ring // 9) for ring in range(36)]
    return Scanner.polygon(
        radius_mm=380.56,
        blocks=34,
        crystals_per_block=(9, 16),
        crystal_pitch_mm=4.03125,
        ring_z_mm=[position - z[-1] / 2 for position in z],
        name="GE Discovery MI",
        coincidence_window_ns=4.9,
        timing_fwhm_ps=385.0,
    )


def mmr() -> Scanner:
    """The Siemens Biograph mMR: 64 rings of 504 positions, of which every ninth is a gap.

    Its sinograms have 344 radial bins and ring differences up to 60, usually in span 11.
    """
    return Scanner.cylinder(
        radius_mm=335.0,
        crystals_per_ring=504,
        rings=64,
        ring_spacing_mm=4.0625,
        name="Siemens mMR",
        gaps=range(0, 504, 9),
        crystals_per_block=(8, 9),
        max_ring_difference=60,
        energy_window_kev=(430, 610),
        energy_resolution=0.145,
    )


def catalogued(scanner: Scanner) -> Scanner:
    """Give a scanner from a file the properties of the preset with exactly its name and size of ring."""
    for preset in (discovery_mi(), mmr()):
        if (preset.name, preset.crystals_per_ring) == (scanner.name, scanner.crystals_per_ring):
            return dataclasses.replace(scanner, **{name: getattr(preset, name) for name in PROPERTIES})
    return scanner
