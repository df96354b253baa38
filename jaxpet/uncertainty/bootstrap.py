"""The spread of any estimator, by resampling one scan."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray

from jaxpet._checks import as_float
from jaxpet.models import Model
from jaxpet.solvers import mlem
from jaxpet.solvers.inputs import checked_counts
from jaxpet.uncertainty.replicates import Estimator, Study, Trial


def bootstrap(
    key: PRNGKeyArray,
    model: Model,
    counts: ArrayLike,
    estimator: Estimator = mlem,
    replicates: int = 100,
    *,
    regions: Mapping[str, ArrayLike] | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Reconstruct many resamples of one scan, binned or in list mode, and keep only the statistics.

    Each detected event is used a Poisson number of times, once on average, so the total varies as it does
    between real scans. A bin of `y` counts gets a Poisson count of mean `y`, and a listed event a weight.

    `counts` are the raw prompts, or `events.counts`. The other arguments and the result are those of
    `replicate_study`, without a truth and so without a bias.

    Example:
        >>> bootstrap(key, model, counts, osem, regions={"lesion": mask}, subsets=8).regions["lesion"].std
    """
    trial = Trial.of(key, model, as_float(checked_counts(model, counts)), estimator, options, regions)
    return trial.repeated(None, replicates, batch_size, progress)
