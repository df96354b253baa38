"""Pictures of images, sinograms and runs. Each function returns its Matplotlib figure."""

from jaxpet.plot.decay import convergence
from jaxpet.plot.entropy import entropy_path
from jaxpet.plot.histories import history
from jaxpet.plot.images import compare, orthogonal
from jaxpet.plot.scans import overview
from jaxpet.plot.sinograms import sinogram

__all__ = ["compare", "convergence", "entropy_path", "history", "orthogonal", "overview", "sinogram"]
