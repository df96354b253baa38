"""Joseph's projector (IEEE Trans. Med. Imaging 1, 1982) in float64 NumPy, sharing no code with jaxpet."""

import itertools

import numpy as np
from scipy.special import ndtr


def project(start, end, grid, images, tof=None, favour=None):
    """Line integrals `(image, [tof,] *line)` of `images`, from end points `(*line, dim)` in mm.

    A line is sampled on the voxel planes of the axis that it travels furthest on; `favour` wins a tie.
    """
    line_shape, images = np.shape(start)[:-1], np.moveaxis(np.asarray(images, float), 0, -1)
    start, end = (np.reshape(points, (-1, grid.ndim)).astype(float) for points in (start, end))
    travel = np.abs(end - start) * (1 + 1e-5 * (np.arange(grid.ndim) == favour))
    result = np.zeros((len(start), 1 if tof is None else tof.bins, images.shape[-1]))
    for axis in range(grid.ndim):
        mine = (travel.argmax(axis=1) == axis) & travel.any(axis=1)
        result[mine] = _along(axis, start[mine], end[mine], grid, images, tof)
    return result.T.reshape(images.shape[-1], *(() if tof is None else (tof.bins,)), *line_shape)


def closest(actual, start, end, grid, images, tof=None):
    """`project`, where each line at 45 degrees takes whichever of y and x explains `actual` better."""
    expected = project(start, end, grid, images, tof, favour=grid.ndim - 2)
    tie = np.isclose(*np.moveaxis(np.abs(end - start)[..., -2:], -1, 0), rtol=1e-5)
    if tie.any():
        both = np.array([expected[..., tie], project(start[tie], end[tie], grid, images, tof, grid.ndim - 1)])
        misfit = ((both - np.asarray(actual)[..., tie]) ** 2).reshape(2, -1, tie.sum()).sum(axis=1)
        expected[..., tie] = np.where(misfit[0] <= misfit[1], *both)
    return expected


def _along(axis, start, end, grid, images, tof):
    shape, length = np.array(grid.shape), np.linalg.norm(end - start, axis=1)
    first, last = ((p - grid.center_mm) / np.array(grid.voxel_mm) + (shape - 1) / 2 for p in (start, end))
    others = [other for other in range(grid.ndim) if other != axis]
    # By (line, plane): the fraction of the way from start to end, and the length that the sample stands for.
    plane, rise = np.arange(shape[axis]), (last - first)[:, axis, None]
    fraction = (plane - first[:, axis, None]) / rise
    half = 0.5 / np.abs(rise)
    step_mm = length[:, None] * ((fraction + half).clip(0, 1) - (fraction - half).clip(0, 1))

    across = [first[:, other, None] + fraction * (last - first)[:, other, None] for other in others]
    planes, samples = np.moveaxis(images, axis, 0), 0
    for corner in itertools.product((0, 1), repeat=len(others)):
        weight, index = step_mm, [plane]
        for position, offset, size in zip(across, corner, shape[others], strict=True):
            voxel = np.floor(position) + offset
            weight = weight * (1 - np.abs(position - voxel)) * ((voxel >= 0) & (voxel < size))
            index.append(voxel.clip(0, size - 1).astype(int))
        samples = samples + weight[..., None] * planes[tuple(index)]
    if tof is None:
        return np.sum(samples, axis=1, keepdims=True)
    edges = (np.arange(tof.bins + 1) - tof.bins / 2) * tof.bin_mm
    beyond_middle = (fraction - 0.5) * length[:, None]
    sigma = tof.fwhm_mm / np.sqrt(8 * np.log(2))
    return np.diff(ndtr((edges[:, None] - beyond_middle[:, None]) / sigma), axis=1) @ samples
