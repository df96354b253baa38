"""Lists of events: their models, their simulation, and conversion to and from sinograms."""

from jaxpet.listmode.bins import bins_of_crystals, bins_of_events

__all__ = ["bins_of_crystals", "bins_of_events"]
