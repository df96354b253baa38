"""Lists of events: their models, their simulation, and conversion to and from sinograms."""

from jaxpet.geometry.bins import bins_of_crystals, bins_of_events
from jaxpet.listmode.conversion import events_from_sinogram, histogram
from jaxpet.listmode.scan import Scan, model, simulate

__all__ = [
    "Scan",
    "bins_of_crystals",
    "bins_of_events",
    "events_from_sinogram",
    "histogram",
    "model",
    "simulate",
]
