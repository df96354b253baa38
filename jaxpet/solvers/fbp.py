"""Filtered back projection (Kak and Slaney, Principles of Computerized Tomographic Imaging, chapter 3)."""

from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float, check_nonnegative, is_traced
from jaxpet._control import scan
from jaxpet.geometry import ImageGrid, ParallelBeam, SinogramGeometry
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.rebinning import Rebinning
from jaxpet.models import EmissionModel
from jaxpet.models.sharded_operator import ShardedOperator
from jaxpet.operators.base import Composed, LinearOperator, Scaled
from jaxpet.solvers.inputs import working_dtype, zero_invalid
from jaxpet.solvers.result import Reconstruction, Status, with_status

Window = Literal["ramp", "shepp-logan", "cosine", "hamming", "hann"]

# What multiplies the ramp, at frequencies from 0 to 1 of the cut-off.
_WINDOWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ramp": np.ones_like,
    "shepp-logan": lambda f: np.sinc(f / 2),
    "cosine": lambda f: np.cos(np.pi * f / 2),
    "hamming": lambda f: 0.54 + 0.46 * np.cos(np.pi * f),
    "hann": lambda f: 0.5 + 0.5 * np.cos(np.pi * f),
}


def fbp(
    model: EmissionModel,
    counts: ArrayLike,
    geometry: ParallelBeam | SinogramGeometry,
    grid: ImageGrid,
    *,
    window: Window = "ramp",
    cutoff: float = 1.0,
    max_ring_difference: int = 7,
) -> Reconstruction:
    """Reconstruct by filtered back projection, in the same units as `mlem`.

    The background is subtracted and the factors are divided out. TOF bins are summed, oblique planes go
    to the slice of their midpoint, bins with a factor of 0 are interpolated, and bins are arc-corrected. The
    image is linear in the counts, so it may be negative. It is 0 outside the field of view.

    Args:
        model: Gives the factors, the background and any number that multiplies its projector. A blur in it
            is not undone.
        counts: The measured counts. Precorrected ones may be negative.
        geometry: That of the model's projector.
        grid: Where to reconstruct. It need not be the model's grid.
        window: What smooths the ramp filter, from the sharpest to the smoothest: "ramp", "shepp-logan",
            "cosine", "hamming" or "hann".
        cutoff: Where the filter ends, as a fraction of the radial bins' Nyquist frequency.
        max_ring_difference: Segments whose mean ring difference is larger are left out. More of them lower
            the noise, but blur along z away from the axis.

    Example:
        >>> image = fbp(model, counts, geometry, grid, window="hann").image
    """
    _check_arguments(model, geometry, grid)
    counts = model.placed_counts(counts)
    if jnp.issubdtype(counts.dtype, jnp.inexact):
        check_nonnegative("counts", jnp.abs(as_float(counts)), "Give a dead bin 0 counts and a factor of 0.")
    rebinning = Rebinning.of(geometry, grid, max_ring_difference)
    response = jnp.asarray(_ramp_response(geometry.shape[-1], window, cutoff))
    result = _fbp(model, counts, rebinning, jnp.asarray(response), grid, FieldOfView.of(geometry))
    if not is_traced(result) and result.status != Status.OK:
        raise ValueError(
            "The image is not finite. Check the model for bad values, and for factors close to 0."
        )
    return result


def _check_arguments(
    model: EmissionModel, geometry: ParallelBeam | SinogramGeometry, grid: ImageGrid
) -> None:
    kinds = ((model, EmissionModel), (geometry, ParallelBeam | SinogramGeometry), (grid, ImageGrid))
    if not all(isinstance(value, kind) for value, kind in kinds):
        raise TypeError(
            "`fbp` takes an EmissionModel, counts, a ParallelBeam or SinogramGeometry, and an ImageGrid, "
            f"but it got {', '.join(type(value).__name__ for value, _ in kinds)}. Bin list-mode events first."
        )
    if geometry.shape != model.data_shape:
        raise ValueError(
            f"`geometry` has shape {geometry.shape}, but the model's data have shape "
            f"{model.data_shape}. Pass the geometry that its projector was made from."
        )
    if grid.ndim != (needed := 2 if isinstance(geometry, ParallelBeam) else 3):
        raise ValueError(
            f"A {type(geometry).__name__} needs a {needed}D grid, but `grid` has shape {grid.shape}."
        )
    if min(geometry.shape[-2:]) < 2:
        raise ValueError(
            f"`fbp` needs at least 2 views and 2 radial bins, but the shape is {geometry.shape}."
        )


def _ramp_response(bins: int, window: str, cutoff: float) -> Float[np.ndarray, " frequency"]:
    """The filter for unit bins. Sampling its kernel, not its response, gets the image's mean right."""
    if window not in _WINDOWS:
        raise ValueError(f"`window` is {window!r}. Choose one of {', '.join(_WINDOWS)}.")
    if not 0 < cutoff <= 1:
        raise ValueError(
            f"`cutoff` is a fraction of the Nyquist frequency, above 0 and at most 1, not {cutoff}."
        )
    # Twice the length, so that the convolution does not wrap round.
    length = 2 ** (2 * bins + 1).bit_length()
    distance = np.minimum(np.arange(length), length - np.arange(length))
    kernel = np.where(distance == 0, 0.25, -(distance % 2) / (np.pi * np.maximum(distance, 1)) ** 2)
    frequency = 2 * np.fft.rfftfreq(length) / cutoff
    return np.fft.rfft(kernel).real * np.where(frequency <= 1, _WINDOWS[window](frequency), 0)


@eqx.filter_jit
def _fbp(
    model: EmissionModel,
    counts: Array,
    rebinning: Rebinning,
    response: Array,
    grid: ImageGrid,
    fov: FieldOfView,
) -> Reconstruction:
    dtype = working_dtype(counts)
    rebinning, response = rebinning.astype(dtype), response.astype(dtype)
    factors, background = (
        zero_invalid(model.on_bins(values, dtype), dtype) for values in (model.factors, model.background)
    )
    data = jnp.where(jnp.isfinite(counts), counts.astype(dtype), 0)
    parts = (_with_four_axes(model.collect(values), grid.ndim) for values in (data, factors, background))
    sinograms = rebinning(*parts) / jnp.asarray(_scale(model.operator), dtype)

    # One more bin at each end, for the voxels at the rim.
    length, bins = 2 * (len(response) - 1), sinograms.shape[-1] + 2
    spectrum = jnp.fft.rfft(jnp.pad(sinograms, ((0, 0), (0, 0), (1, 1))), length) * response[None, None]
    filtered = jnp.fft.irfft(spectrum, length)[..., :bins] / jnp.abs(rebinning.bin_mm)
    image = jnp.where(fov.mask(grid), _backproject(filtered, rebinning, grid), 0)

    valid = model.is_valid() & jnp.isfinite(counts).all()
    _, status = with_status(jnp.abs(image), valid)
    return Reconstruction(jnp.where(status == Status.OK, image, 0), None, status, jnp.int32(0), jnp.int32(0))


def _with_four_axes(values: Array, image_ndim: int) -> Float[Array, "tof plane view radial"]:
    values = jnp.array(values, ndmin=image_ndim + 1)
    return values if image_ndim == 3 else values[:, None]


def _scale(operator: LinearOperator) -> ArrayLike:
    """The product of the numbers that multiply the parts of an operator."""
    if isinstance(operator, ShardedOperator):
        return _scale(operator.shares.own())
    if isinstance(operator, Scaled):
        return operator.scale * _scale(operator.operator)
    if isinstance(operator, Composed):
        return jnp.multiply(_scale(operator.outer), _scale(operator.inner))
    return 1.0


def _backproject(filtered: Float[Array, "slice view radial"], rebinning: Rebinning, grid: ImageGrid) -> Array:
    """Interpolate each view at each voxel. The projector's adjoint would leave a moire pattern."""
    y, x = (jnp.asarray(axis, filtered.dtype) for axis in np.ix_(*grid.axes_mm()[-2:]))
    rows = jnp.moveaxis(filtered, 0, -1) * rebinning.angle_weights[:, None, None]

    def add_view(image: Array, view: Array) -> tuple[Array, None]:
        angle = rebinning.angles[view]
        position = (x * jnp.cos(angle) + y * jnp.sin(angle) - rebinning.first_mm) / rebinning.bin_mm + 1
        low = jnp.clip(jnp.floor(position), 0, rows.shape[1] - 2)
        below, above = (jnp.take(rows[view], low.astype(jnp.int32) + i, axis=0, mode="clip") for i in (0, 1))
        return image + below + (position - low)[..., None] * (above - below), None

    blank = jnp.zeros_like(filtered, shape=(*grid.shape[-2:], len(filtered)))
    return jnp.moveaxis(scan(add_view, blank, len(rows))[0], -1, 0).reshape(grid.shape)
