"""Lists of events padded to a few lengths, so that a solver compiles once for many lists."""

import numpy as np
from jaxtyping import Array

from jaxpet._checks import as_array, is_traced
from jaxpet._lengths import resized
from jaxpet.models.base import AnyModel
from jaxpet.models.listmode import ListModeModel
from jaxpet.physics.terms import Term


def padded(model: AnyModel, counts: Array) -> tuple[AnyModel, Array]:
    """Add events of no length and no counts to a concrete list. Anything else is returned as it is.

    They come last in the operator's order, so every event stays in its subset and results change by rounding
    only. Counts of the wrong shape are left for the solver's checks.
    """
    if not isinstance(model, ListModeModel) or is_traced(model, counts):
        return model, counts
    if isinstance(model.factors, Term) or isinstance(model.background, Term):
        return model, counts
    operator = model.operator.padded()
    (events,), (length,) = model.operator.out_shape, operator.out_shape
    if operator is model.operator or np.shape(counts) != (events,):
        return model, counts

    def extended(values: Array) -> Array:
        return resized(as_array(values), length) if np.shape(values) == (events,) else values

    terms = extended(model.factors), extended(model.background)
    return model.placed(model.placement, operator, *terms), extended(counts)
