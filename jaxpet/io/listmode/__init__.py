"""List-mode files, read a chunk at a time: Siemens's for the mMR, and PETSIRD."""

from jaxpet.geometry import Events
from jaxpet.io.listmode.base import ListMode
from jaxpet.io.listmode.mmr import MmrListMode
from jaxpet.io.listmode.petsird import PetsirdListMode, is_petsird

__all__ = ["Events", "ListMode", "MmrListMode", "PetsirdListMode", "is_petsird"]
