"""Photons that scatter once in the body: their simulation, and its fit to a scan."""

from jaxpet.physics.scatter.compton import EnergyWindow
from jaxpet.physics.scatter.simulation import simulate_scatter
from jaxpet.physics.scatter.tails import fit_tails, scatter_tails

__all__ = ["EnergyWindow", "fit_tails", "scatter_tails", "simulate_scatter"]
