from types import SimpleNamespace

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxpet as jp

GRID = jp.ImageGrid((5, 6, 8), (4.0, 3.0, 2.0), center_mm=(10, 0, -20))
FLAT = jp.ImageGrid((6, 8), (3.0, 2.0))


def pictures(figure):
    return [axes.images[0] for axes in figure.axes if axes.images]


def test_compare_shares_one_scale_and_counts_voxels_without_a_grid():
    first, second = pictures(jp.plot.compare(low=np.ones((6, 8)), high=np.full((6, 8), 3)))
    assert first.get_clim() == second.get_clim() == (0, 3)
    assert [first.axes.get_title(), second.axes.get_title()] == ["low", "high"]
    assert first.axes.get_xlabel() == "x (voxels)"
    assert list(first.get_extent()) == [-0.5, 7.5, 5.5, -0.5]


def test_compare_takes_mm_from_a_phantom_and_unwraps_results_and_files():
    phantom, image = jp.phantoms.shepp_logan(FLAT), np.arange(48.0).reshape(6, 8)
    file = SimpleNamespace(values=image, grid=FLAT)
    shown = pictures(jp.plot.compare(a=phantom, b=SimpleNamespace(image=image), c=file, d=image, e=image))
    assert shown[0].axes.get_ylabel() == "y (mm)"
    assert list(shown[0].get_extent()) == [-8, 8, 9, -9]
    np.testing.assert_array_equal(
        [picture.get_array() for picture in shown], [phantom.activity, *[image] * 4]
    )


def test_a_point_is_drawn_where_it_is_in_radiological_display():
    image = np.zeros(GRID.shape)
    image[0, 1, 6] = 1
    z, y, x = 2.0, -4.5, -15.0
    figure = jp.plot.orthogonal(image, GRID, at_mm=(z, y, x))
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1]
    for picture, point in zip(pictures(figure), [(x, y), (x, z), (y, z)], strict=True):
        column, row = picture.axes.transData.transform(point).astype(int)
        assert pixels[row, column].tolist() == list(picture.cmap(1.0, bytes=True))
        assert picture.axes.yaxis_inverted()
        assert not picture.axes.xaxis_inverted()


def test_compare_shows_three_views_of_volumes_and_one_of_a_single_plane():
    image = np.random.default_rng(0).random(GRID.shape)
    shown = pictures(jp.plot.compare(GRID, a=image, b=2 * image, at_mm=(10, 1.5, -19)))
    for picture, expected in zip(shown[1::2], (image[2], image[:, 3], image[:, :, 4]), strict=True):
        np.testing.assert_array_equal(picture.get_array(), 2 * expected)
    assert len(pictures(jp.plot.orthogonal(image[:1]))) == 1


@pytest.mark.parametrize(
    ("fill", "corner", "limits"),
    [
        (1, 1e6, (0, 1)),
        (0, 5, (0, 5)),
        (0, 0, (0, 1)),
        (2, np.nan, (0, 2)),
        (-2, 1, (-2, 2)),
        (1e-20, 0, (0, 1e-20)),
    ],
)
def test_the_scale_suits_outliers_points_blanks_and_signs(fill, corner, limits):
    image = np.full((40, 40), fill, float)
    image[0, 0] = corner
    assert pictures(jp.plot.compare(image=image))[0].get_clim() == limits


def test_differences_have_their_own_scale_but_noisy_estimates_do_not():
    truth, signs = np.full((6, 8), 100.0), np.resize([1.0, -1.0], (6, 8))
    images = {"truth": truth, "change": 2 * signs, "abs_error": truth / 100, "with_mu_error": 1.2 * truth}
    limits = [picture.get_clim() for picture in pictures(jp.plot.compare(**images, fbp=truth + 110 * signs))]
    assert limits == [(0, 210), (-2, 2), (-2, 2), (0, 210), (0, 210)]


def test_plots_draw_in_the_axes_given_and_leave_the_others_alone():
    figure, axes = plt.subplots(2, 3)
    volume, open_figures = np.ones(GRID.shape), plt.get_fignums()
    assert jp.plot.compare(GRID, a=volume, b=volume, ax=axes[0, :2]) is figure
    assert jp.plot.orthogonal(volume, GRID, ax=list(axes[1, :2]), title="mine") is figure
    assert jp.plot.sinogram(volume, ax=axes[1, 2]) is figure
    assert [len(panel.images) + len(panel.collections) for panel in axes.flat] == [1, 1, 0, 1, 1, 1]
    assert axes[0, 2].axison and figure.get_suptitle() == "" and axes[1, 0].get_title().startswith("mine")
    assert plt.get_fignums() == open_figures
    with pytest.raises(ValueError, match="1 axes for 2 images"):
        jp.plot.compare(a=volume, b=volume, ax=axes[0, 2])
    with pytest.raises(TypeError, match="Matplotlib axes"):
        jp.plot.compare(a=volume, ax=figure)


def test_a_figure_that_a_notebook_shows_as_a_value_is_not_left_to_be_shown_again(monkeypatch):
    figure = jp.plot.compare(image=np.ones((2, 2)))
    figure._repr_mimebundle_()
    assert plt.fignum_exists(figure.number)
    monkeypatch.setattr(matplotlib, "get_backend", lambda: "module://matplotlib_inline.backend_inline")
    figure._repr_mimebundle_()
    assert not plt.fignum_exists(figure.number)


def test_bad_images_are_refused():
    image = np.ones(FLAT.shape)
    other = SimpleNamespace(values=image, grid=jp.ImageGrid(FLAT.shape, 1.0))
    faults = {
        "nothing to show": {},
        "`b` has shape": {"a": image, "b": image.T},
        "an image is": {"a": image.ravel()},
        "different grids": {"a": other, "b": SimpleNamespace(values=image, grid=FLAT)},
        "point of the image": {"a": np.ones(GRID.shape), "at_mm": (0, 0, 99)},
        "`vmax`": {"a": image, "vmax": -1},
    }
    for cause, arguments in faults.items():
        with pytest.raises(ValueError, match=cause):
            jp.plot.compare(**arguments)
    with pytest.raises(TypeError, match="by name"):
        jp.plot.compare(image, other=image)


def test_orthogonal_views_keep_their_labels_under_a_title_of_two_lines():
    grid = jp.ImageGrid((12, 28, 28), 20.0)
    figure = jp.plot.orthogonal(np.ones(grid.shape), grid, title="one\ntwo")
    figure.draw_without_rendering()
    drawn = figure.get_tightbbox()
    assert drawn.y0 >= 0 and drawn.y1 <= figure.get_figheight()
    widths = [panel.get_position().width for panel in figure.axes[:3]]
    np.testing.assert_allclose(widths, widths[0], rtol=0.02)
