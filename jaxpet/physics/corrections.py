"""The rules by which every builder of a model reads its arguments."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import as_float, check_shape, is_sharded, is_traced
from jaxpet.geometry import TOF, ImageGrid, Scanner, SinogramGeometry
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.grid import checked_grid
from jaxpet.geometry.sinogram import Geometry
from jaxpet.operators import LinearOperator
from jaxpet.physics import maps
from jaxpet.physics.attenuation import MU_REMEDY, Attenuation
from jaxpet.physics.normalisation import PairSums, has_crystal_pairs
from jaxpet.physics.response import image_response
from jaxpet.physics.terms import PerBin, Shape, checked, times
from jaxpet.projectors import projector


def binned_geometry(geometry: Geometry | Scanner, tof: TOF | None) -> Geometry:
    """The bins that could hold an event. A scanner has one for each pair of crystals and each of `tof`."""
    if not isinstance(geometry, Geometry | Scanner):
        raise TypeError(
            f"`geometry` is a {type(geometry).__name__}. Use a SinogramGeometry, ParallelBeam or Scanner."
        )
    return SinogramGeometry.of_all_pairs(geometry, tof) if isinstance(geometry, Scanner) else geometry


def full_normalisation(
    given: Geometry | Scanner,
    shape: Shape,
    normalisation: PerBin | None,
    efficiencies: ArrayLike | None,
    factors: PerBin | None,
) -> Any:
    """All factors but attenuation. They must broadcast to `shape`.

    A `normalisation` is complete. By default it counts each bin's crystal pairs, with any `efficiencies`;
    bins that were resampled have been normalised already. `factors` multiply it.
    """
    geometry = binned_geometry(given, None)
    if normalisation is not None:
        if efficiencies is not None:
            raise ValueError(
                "A `normalisation` is complete, with the crystals' efficiencies in it. Leave out "
                "`efficiencies`, or give what multiplies them as `factors`."
            )
        complete = checked("normalisation", normalisation, shape)
    elif has_crystal_pairs(geometry):
        if isinstance(given, Scanner) and efficiencies is not None and given.crystals_per_ring % 2:
            check_shape("efficiencies", efficiencies, (given.rings, given.crystals_per_ring))
            gaps = geometry.scanner.crystals_per_ring - np.size(efficiencies)
            efficiencies = jnp.pad(jnp.ravel(as_float(efficiencies)), (0, gaps))[None]
        complete = PairSums.of(geometry.with_tof(None), efficiencies)
    elif efficiencies is None:
        complete = jnp.ones((), float)
    else:
        raise ValueError("These bins do not belong to crystal pairs. Put the `efficiencies` into `factors`.")
    return complete if factors is None else times(complete, checked("factors", factors, shape))


def per_tof_bin(
    name: str,
    background: PerBin,
    geometry: Geometry,
    given: Geometry | Scanner,
    shares: ArrayLike | None = None,
) -> Any:
    """Each bin's background.

    Values without a time-of-flight axis are each line's total, of which a bin gets its `shares`, by default
    equal ones. One number is the value of each bin of the geometry as it was `given`.
    """
    background, rank = checked(name, background, geometry.shape), len(geometry.shape)
    is_per_line = np.ndim(background) > 0 or getattr(given, "tof", None) is None
    if geometry.tof is None or np.ndim(background) == rank or not is_per_line:
        return background
    return times(
        background, np.full((1,) * rank, 1 / geometry.tof.bins, np.float32) if shares is None else shares
    )


def checked_map(
    mu: ArrayLike, mu_grid: ImageGrid, geometry: Geometry, within: ImageGrid | None = None
) -> tuple[Array, ImageGrid]:
    """An attenuation map fit for use, and its grid. Given `within`, only edges inside it are checked."""
    check_shape("mu", mu, checked_grid(mu_grid).shape)
    mu, field = maps.without_negatives("mu", mu, MU_REMEDY), FieldOfView.of(geometry)
    if not is_traced(mu) and not is_sharded(mu):
        maps.check_unit(np.asarray(mu))
        maps.check_edges(np.asarray(mu), mu_grid, field, within)
    longer = EndSlices.of(mu_grid, field)
    return (as_float(mu), mu_grid) if longer is None else (longer(mu), longer.out_grid)


def attenuation_term(mu: Array, mu_grid: ImageGrid, geometry: Geometry) -> Attenuation:
    return Attenuation(projector(geometry.with_tof(None), mu_grid), mu)


def image_stage(
    geometry: Geometry, grid: ImageGrid, fwhm_mm: ArrayLike | Sequence[float] | None
) -> tuple[LinearOperator | None, ImageGrid]:
    """What happens to an image before it is projected, if anything, and the grid that it is then on."""
    is_table = isinstance(geometry, SinogramGeometry) and geometry.scanner.rings == 1
    response = image_response(geometry.scanner if is_table else geometry, checked_grid(grid), fwhm_mm)  # pyright: ignore
    if (longer := EndSlices.of(grid, FieldOfView.of(geometry))) is None:
        return response, grid
    return longer if response is None else longer @ response, longer.out_grid


class EndSlices(LinearOperator):
    """Repeats an end slice whose centre falls short of the scanner's last plane, by less than a slice.

    A projector fades to 0 beyond that centre, so it would give that plane only part of a body that goes on.
    """

    grid: ImageGrid = eqx.field(static=True)
    added: tuple[int, int] = eqx.field(static=True)
    field: FieldOfView = eqx.field(static=True)

    @classmethod
    def of(cls, grid: ImageGrid, field: FieldOfView) -> "EndSlices | None":
        if grid.ndim == 2:
            return None
        z = grid.axes_mm()[0]
        low, high = (
            int(0.01 < short_mm / grid.voxel_mm[0] <= 0.999)
            for short_mm in (z[0] - field.low_z_mm, field.high_z_mm - z[-1])
        )
        return cls(grid, (low, high), field) if low or high else None

    @property
    def out_grid(self) -> ImageGrid:
        return self.grid.padded([self.added, (0, 0), (0, 0)])

    @property
    def in_shape(self) -> Shape:
        return self.grid.shape

    @property
    def out_shape(self) -> Shape:
        return self.out_grid.shape

    def apply(self, x: Float[Array, "z y x"]) -> Float[Array, "longer y x"]:
        return jnp.concatenate([x[: self.added[0]], x, x[len(x) - self.added[1] :]])

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.field.mask(self.grid)
