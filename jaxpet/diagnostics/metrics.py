"""How close an image is to a known one.

Each takes one image and works under `jit`, `vmap` and `grad`, so it can be a loss or a solver's `record`.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import as_float, check_array, check_shape, checked_mask, is_traced
from jaxpet._module import Module

Scalar = Float[Array, ""]

_PETRIC_RMSE = 0.01
_PETRIC_REGION_ERROR = 0.005


def nrmse(image: ArrayLike, truth: ArrayLike, mask: ArrayLike | None = None) -> Scalar:
    """The root-mean-square error over that of an empty image: `|image - truth| / |truth|`, within `mask`."""
    image, truth = _images(image=image, truth=truth)
    inside = _mask("mask", mask, image)
    size = _rms(truth, inside)
    _require(size > 0, "`truth` is 0 wherever it is compared. Check the mask and the order of the arguments.")
    return _rms(image - truth, inside) / size


def psnr(image: ArrayLike, truth: ArrayLike, mask: ArrayLike | None = None) -> Scalar:
    """The peak signal-to-noise ratio in dB, `20 log10(max(truth) / RMSE)`, both within `mask`."""
    image, truth = _images(image=image, truth=truth)
    inside = _mask("mask", mask, image)
    peak = jnp.where(inside, truth, 0).max()
    _require(peak > 0, "`truth` has no positive peak. Check the mask and the order of the arguments.")
    return -20 * jnp.log10(_rms(image - truth, inside) / peak)


def contrast_recovery(image: ArrayLike, truth: ArrayLike, region: ArrayLike, background: ArrayLike) -> Scalar:
    """The image's contrast, `mean(region) / mean(background) - 1`, as a fraction of the true contrast.

    This is NEMA NU 2's percent contrast over 100, for hot and for cold regions.
    """
    image, truth = _images(image=image, truth=truth)
    region, background = _mask("region", region, image), _mask("background", background, image)
    measured, true = (
        _mean(values, region) / _level(name, values, background) - 1
        for name, values in (("image", image), ("truth", truth))
    )
    _require(
        jnp.abs(true) > 1e-5,
        "`truth` has the same mean in `region` as in `background`, so there is no contrast to recover. "
        "Check the two masks.",
    )
    return measured / true


def background_variability(image: ArrayLike, regions: Sequence[ArrayLike] | ArrayLike) -> Scalar:
    """NEMA NU 2's background variability: the sample standard deviation of region means, over their mean.

    Args:
        image: One image.
        regions: Two or more masks of equal size in a uniform background, as a list or stacked.
    """
    (image,) = _images(image=image)
    masks = jnp.asarray(regions)
    if masks.ndim != image.ndim + 1 or len(masks) < 2:
        raise ValueError(
            f"`regions` has shape {masks.shape}. Give a list of two or more masks of shape {image.shape}."
        )
    means = jnp.stack([_mean(image, _mask(f"regions[{i}]", mask, image)) for i, mask in enumerate(masks)])
    everywhere = jnp.ones(len(means), bool)
    deviations = means / _level("image", means, everywhere) - 1
    return _rms(deviations, everywhere) * (len(means) / (len(means) - 1)) ** 0.5


class PetricCriteria(Module):
    """Errors against a converged image, each over that image's background mean.

    Attributes:
        object_rmse: The root-mean-square error over the whole object.
        background_rmse: The same over the background.
        region_errors: The absolute error of each region's mean.
    """

    object_rmse: Float[Array, "..."]
    background_rmse: Float[Array, "..."]
    region_errors: dict[str, Float[Array, "..."]]

    @property
    def worst(self) -> Float[Array, "..."]:
        """The largest error as a multiple of its limit: 0.01 for each RMSE and 0.005 for each region."""
        rmses = [self.object_rmse / _PETRIC_RMSE, self.background_rmse / _PETRIC_RMSE]
        regions = [error / _PETRIC_REGION_ERROR for error in self.region_errors.values()]
        return jnp.stack(rmses + regions).max(axis=0)

    @property
    def passed(self) -> Bool[Array, "..."]:
        """Whether every error is within its limit."""
        return self.worst <= 1


def petric_criteria(
    image: ArrayLike,
    reference: ArrayLike,
    whole_object: ArrayLike,
    background: ArrayLike,
    regions: Mapping[str, ArrayLike] | None = None,
) -> PetricCriteria:
    """How far an image is from convergence, by the criteria of the PETRIC reconstruction challenge.

    Args:
        image: The image to judge.
        reference: The converged image for the same data and prior.
        whole_object: A mask of the object.
        background: A mask of a uniform part of it.
        regions: Named masks whose means must have converged.

    Example:
        >>> petric_criteria(result.image, converged, phantom.mu > 0, background, phantom.regions).passed
    """
    image, reference = _images(image=image, reference=reference)
    whole_object = _mask("whole_object", whole_object, image)
    background = _mask("background", background, image)
    if not isinstance(regions, Mapping | None):
        raise TypeError(f"`regions` is a {type(regions).__name__}. Name the masks: `{{'lesion': mask}}`.")
    error = (image - reference) / _level("reference", reference, background)
    region_errors = {
        name: jnp.abs(_mean(error, _mask(f"regions[{name!r}]", mask, image)))
        for name, mask in (regions or {}).items()
    }
    return PetricCriteria(_rms(error, whole_object), _rms(error, background), region_errors)


def _images(**images: ArrayLike) -> list[Float[Array, "..."]]:
    arrays = []
    for name, values in images.items():
        check_array(name, values)
        arrays.append(as_float(values))
        _require(jnp.isfinite(arrays[-1]).all(), f"`{name}` has NaN or infinite values. Check its source.")
    check_shape(next(iter(images)), arrays[0], arrays[-1].shape)
    return arrays


def _mask(name: str, mask: ArrayLike | None, image: Array) -> Bool[Array, "..."]:
    return jnp.ones(image.shape, bool) if mask is None else checked_mask(name, mask, image.shape)


def _require(condition: Bool[Array, ""], message: str) -> None:
    if not is_traced(condition) and not condition:
        raise ValueError(message)


def _level(name: str, values: Array, background: Bool[Array, "..."]) -> Scalar:
    level = _mean(values, background)
    _require(level > 0, f"`{name}` has no activity in the background. Choose a warm, uniform part of it.")
    return level


@jax.jit
def _mean(values: Array, mask: Bool[Array, "..."]) -> Scalar:
    return values.mean(where=mask)


@jax.jit
def _rms(values: Array, mask: Bool[Array, "..."]) -> Scalar:
    """Safe from overflow in any unit of activity, and with a gradient of 0 where all values are 0."""
    values = jnp.where(mask, values, 0)
    largest = jax.lax.stop_gradient(jnp.abs(values).max())
    scaled = jnp.where(largest > 0, values / jnp.where(largest > 0, largest, 1), 1)
    return largest * jnp.sqrt(_mean(scaled**2, mask))
