"""Compton scattering of 511 keV photons (Klein and Nishina), and their detection afterwards.

Energies are shares of 511 keV, and cross-sections are in units of the squared classical electron radius.
"""

import functools
import math

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import is_traced
from jaxpet.geometry import Scanner
from jaxpet.geometry.tof import FWHM_PER_SIGMA

_PEAK_KEV = 511.0


class EnergyWindow(eqx.Module):
    """The energies that a scanner accepts. The defaults are the Siemens mMR's, and all may be traced.

    Args:
        low_kev: The lower threshold.
        high_kev: The upper threshold.
        resolution: The FWHM at 511 keV, as a share of that. The FWHM grows with the root of the energy.
    """

    low_kev: ArrayLike = 430.0
    high_kev: ArrayLike = 610.0
    resolution: ArrayLike = 0.145

    def __check_init__(self) -> None:
        low, high, resolution = self.low_kev, self.high_kev, self.resolution
        if not is_traced(low, high) and not 0 <= np.asarray(low) < _PEAK_KEV < np.asarray(high) < math.inf:
            raise ValueError(f"The window from {low} to {high} keV must hold 511 keV. Give both ends in keV.")
        if not is_traced(resolution) and not 0 < np.asarray(resolution) < 1:
            raise ValueError(f"`resolution` is {resolution}. Give a share between 0 and 1: 0.145 for 14.5%.")

    @classmethod
    def of(cls, scanner: Scanner) -> "EnergyWindow":
        """The window and the resolution that a scanner states, with the defaults for what it does not."""
        usual = cls()
        low, high = scanner.energy_window_kev or (usual.low_kev, usual.high_kev)
        return cls(low, high, scanner.energy_resolution or usual.resolution)

    def accepted(self, cosine: Float[Array, "..."]) -> Float[Array, "..."]:
        """The share that is accepted of the photons that scattered through an angle with this cosine."""
        root = jax.lax.rsqrt(2 - cosine)
        sharpness = FWHM_PER_SIGMA / math.sqrt(2) / self.resolution
        low, high = (
            jax.lax.erf(sharpness * root * (end / _PEAK_KEV * (2 - cosine) - 1))
            for end in (self.low_kev, self.high_kev)
        )
        return (high - low) / 2


def total_cross_section(energy: Float[np.ndarray, "..."] | float) -> Float[np.ndarray, "..."]:
    wide = 1 + 2 * energy
    log = np.log(wide)
    bracket = 2 * (1 + energy) / wide - log / energy
    return 2 * np.pi * ((1 + energy) / energy**2 * bracket + log / (2 * energy) - (1 + 3 * energy) / wide**2)


def angular_density(cosine: Float[Array, "..."]) -> Float[Array, "..."]:
    """The share of scattered photons that go into each steradian."""
    energy = jax.lax.rsqrt(2 - cosine) ** 2
    return energy**2 * (energy + 1 - cosine + cosine**2) * float(0.5 / total_cross_section(1.0))


def attenuation_gain(cosine: Float[Array, "..."]) -> Float[Array, "..."]:
    """How many times more strongly matter attenuates a photon after it has scattered."""
    return functools.reduce(lambda so_far, term: so_far * cosine + term, _GAIN[1:], cosine * 0 + _GAIN[0])


# A polynomial is within 1e-4 of the formula, and spares the innermost loop a logarithm and five divisions.
_COSINES = np.cos(np.linspace(0, np.pi, 32))
_GAIN = np.polyfit(_COSINES, total_cross_section(1 / (2 - _COSINES)) / total_cross_section(1.0), 5).tolist()
