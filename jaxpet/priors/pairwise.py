"""Priors that add up a potential over pairs of neighbouring voxels."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, UInt32

from jaxpet._checks import all_nonnegative, as_float, check_nonnegative, check_shape, whole_number
from jaxpet.geometry.grid import ImageGrid, checked_grid
from jaxpet.operators.rows import materialise, total
from jaxpet.priors.base import Image, Prior, Scalar, parameter
from jaxpet.priors.neighbours import checked_anatomy, most_similar, offsets, shifter

Pairwise = TypeVar("Pairwise", bound="PairwisePrior")


class PairwisePrior(Prior):
    """`beta / 2 * sum_j sum_k w_jk kappa_j kappa_k potential(x_j, x_k)`.

    `k` runs over the 26 neighbours of `j` that lie inside the volume (8 in 2D), and `w_jk` is the voxel's
    side along x over the distance between the two. A subclass defines `potential` and `stiffness`.

    Args:
        grid: The image's grid.
        beta: The weight, at least 0.
        kappa: An image of weights of at least 0. By default 1.
    """

    grid: ImageGrid = eqx.field(static=True)
    beta: Scalar
    kappa: Image | None
    # Bit `i` says whether a voxel keeps its neighbour `offsets(grid)[i]`. `None` keeps them all.
    kept: UInt32[Array, "..."] | None

    def __init__(self, grid: ImageGrid, beta: ArrayLike = 1.0, kappa: ArrayLike | None = None) -> None:
        self.grid = checked_grid(grid)
        self.beta = parameter("beta", beta)
        if kappa is not None:
            check_shape("kappa", kappa, grid.shape)
            check_nonnegative("kappa", kappa, "Give finite weights of at least 0.")
        self.kappa = None if kappa is None else as_float(kappa)
        self.kept = None

    @abc.abstractmethod
    def potential(self, a: Image, b: Image) -> Image:
        """The penalty on each pair of values. It must be symmetric in the two."""

    @abc.abstractmethod
    def stiffness(self, a: Image, b: Image) -> Image:
        """`slope(a, b) / (a - b)`, which unlike the second derivative stays positive across an edge."""

    def slope(self, a: Image, b: Image) -> Image:
        """The potential's derivative by `a`."""
        return self.stiffness(a, b) * (a - b)

    def __call__(self, image: ArrayLike) -> Scalar:
        return _penalty(self, as_float(image))

    def gradient(self, image: ArrayLike) -> Image:
        return _over_neighbours(self, type(self).slope, as_float(image))

    def curvature(self, image: ArrayLike) -> Image:
        return _over_neighbours(self, type(self).stiffness, as_float(image))

    def within(self, seen: Bool[Array, "..."]) -> Self:
        check_shape("image", seen, self.grid.shape)
        kappa = seen * (jnp.float32(1) if self.kappa is None else self.kappa)
        return eqx.tree_at(lambda prior: prior.kappa, self, kappa, is_leaf=lambda leaf: leaf is None)

    def is_valid(self) -> Bool[Array, ""]:
        return all_nonnegative(*jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array)))


def _summed_potential(prior: PairwisePrior, image: Image) -> Scalar:
    return _over_neighbours(prior, type(prior).potential, image, pairs_once=True).sum()


def _penalty_jvp(primals: tuple[PairwisePrior, Image], tangents: tuple[Any, Any]) -> tuple[Scalar, Scalar]:
    """By the image it takes the slopes. Reverse mode through the potentials costs ten times as much."""
    (prior, image), (prior_change, image_change) = primals, tangents
    value, change = eqx.filter_jvp(lambda p: _summed_potential(p, image), (prior,), (prior_change,))
    change = jnp.zeros_like(value) if change is None else change
    if image_change is not None:
        change += (PairwisePrior.gradient(prior, image) * image_change).sum()
    return value, change


_penalty = eqx.filter_custom_jvp(_summed_potential)
_penalty.def_jvp(_penalty_jvp)


@eqx.filter_jit
def _over_neighbours(
    prior: Pairwise, term: Callable[[Pairwise, Image, Image], Image], image: Image, pairs_once: bool = False
) -> Image:
    """Each voxel's weighted sum of `term`. It reads its neighbours and writes only itself, in one loop."""
    grid = prior.grid
    check_shape("image", image, grid.shape)
    prior = jax.tree.map(lambda x: x.astype(image.dtype) if eqx.is_inexact_array(x) else x, prior)
    kappa = jnp.ones_like(image) if prior.kappa is None else prior.kappa
    image_at, kappa_at, pair = shifter(image), shifter(kappa), jax.jit(functools.partial(term, prior))
    kept_at = None if prior.kept is None else shifter(prior.kept)

    def weighted(index: int, step: np.ndarray) -> Image:
        weight = grid.voxel_mm[-1] / float(np.linalg.norm(step * grid.voxel_mm)) * kappa_at(step)
        if kept_at is not None:
            votes = (kept_at(0 * step) >> index & 1) + (kept_at(step) >> (index ^ 1) & 1)
            weight *= votes.astype(jnp.int32).astype(image.dtype) / 2
        return weight * pair(image, image_at(step))

    steps = list(enumerate(offsets(grid)))[:: 2 if pairs_once else 1]
    return materialise(lambda: prior.beta * kappa * total(weighted(*step) for step in steps))


def bowsher(prior: Pairwise, anatomy: ArrayLike, neighbours: int | None = None) -> Pairwise:
    """Make a prior follow anatomy: each voxel keeps only the neighbours that are most like it there.

    This is the method of Bowsher et al., IEEE NSS/MIC 2004. A pair that only one of its voxels keeps has half
    its weight. The choice is discrete, so the derivative by `anatomy` is 0.

    Args:
        prior: A quadratic, Huber, total variation or relative difference prior.
        anatomy: An MR or CT image on the prior's grid.
        neighbours: How many to keep; by default 4 of 8 in 2D, and 6 of 26 in 3D. Ties go to the nearest.

    Example:
        >>> prior = bowsher(RelativeDifference(grid, beta=0.1, epsilon=1e-3), mr_image)
    """
    if not isinstance(prior, PairwisePrior):
        raise TypeError(
            f"`prior` is a {type(prior).__name__}, which has no neighbours to choose among. "
            "Pass one such as `Quadratic(grid, beta)`."
        )
    grid, most = prior.grid, len(offsets(prior.grid))
    count = whole_number("neighbours", 2 * grid.ndim if neighbours is None else neighbours)
    if count > most:
        raise ValueError(f"`neighbours={count}` exceeds the {most} that a voxel has. Use at most {most}.")
    kept = _kept(checked_anatomy(anatomy, grid.shape), grid, count)
    return eqx.tree_at(lambda p: p.kept, prior, kept, is_leaf=lambda x: x is None)


@eqx.filter_jit
def _kept(anatomy: Float[Array, "..."], grid: ImageGrid, count: int) -> UInt32[Array, "..."]:
    chosen, _ = most_similar(anatomy[None], offsets(grid), count)
    return (jnp.uint32(1) << chosen.astype(jnp.uint32)).sum(axis=1, dtype=jnp.uint32).reshape(grid.shape)
