"""Projections and reconstructions against STIR's, from its files, with no fitted scale."""

import functools
import json

import numpy as np
import pytest

import jaxpet as jp

RECONSTRUCTED = ["a_thorax_2d", "b1_span1", "b2_span3_mash2"]


class Case:
    """One folder of STIR's files. STIR measures lengths in units of the x voxel size, and masks images."""

    def __init__(self, folder, image, sinogram):
        self.folder = folder
        self.parameters = json.loads((folder / "params.json").read_text())
        self.grid, self.geometry = jp.io.read_grid(folder / image), jp.io.read_geometry(folder / sinogram)
        self.in_mm = jp.projector(self.geometry, self.grid)
        self.dx = self.grid.voxel_mm[-1]
        _, ny, nx = self.grid.shape
        _, j, i = np.indices(self.grid.shape)
        self.mask = (i - nx // 2) ** 2 + (j - ny // 2) ** 2 < ((nx - 1) // 2) ** 2

    def __getitem__(self, name):
        return jp.io.read(self.folder / name).values

    def error(self, ours, name):
        theirs = self[name].astype(float)
        assert ours.shape == theirs.shape
        return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)

    def attenuation_factors(self):
        mu = jp.io.read_attenuation(self.folder / "attenuation.hv")
        return jp.attenuation_factors(self.in_mm, self.mask * mu.values)


@pytest.fixture(scope="module")
def load(reference_data):
    @functools.cache
    def case(name, image="emission.hv", sinogram="forward.hs"):
        return Case(reference_data / "stir" / name, image, sinogram)

    return case


@pytest.mark.parametrize("name", [*RECONSTRUCTED, "b3_arccorrected_offset"])
def test_projection(load, name):
    case = load(name)
    assert case.error(case.in_mm(case.mask * case["emission.hv"] / case.dx), "forward.hs") < 2e-3


@pytest.mark.parametrize("name", RECONSTRUCTED)
def test_attenuation_factors(load, name):
    case = load(name)
    assert case.error(case.attenuation_factors(), "attenuation_factors.hs") < 2e-3


@pytest.mark.filterwarnings("ignore:.*no voxel or background can explain")
@pytest.mark.parametrize("name", RECONSTRUCTED)
def test_reconstruction(load, name):
    case = load(name)
    model = jp.EmissionModel(
        case.in_mm / case.dx, case.attenuation_factors(), case.parameters["background_per_bin"]
    )
    for file, run in case.parameters["reconstructions"].items():
        solver = jp.mlem if run["subsets"] == 1 else functools.partial(jp.osem, subsets=run["subsets"])
        result = solver(model, case["prompts.hs"], iterations=run["full_iterations"], init=case.mask)
        assert case.error(result.image, file) < 1e-2


def test_measured_mmr_scan(load):
    case = load("d_mmr_measured", "osem_4subsets_8.hv", "prompts.hs")
    factors = case["crystal_pairs.hs"] / 500
    model = jp.EmissionModel(case.in_mm / case.dx, factors, factors * case.parameters["additive_term"])
    result = jp.osem(model, case["prompts.hs"], subsets=4, iterations=2, init=case.mask)
    assert case.error(result.image, "osem_4subsets_8.hv") < 1e-2


def test_time_of_flight(load):
    case = load("c_tof")
    assert case.error(case.in_mm(case.mask * case["emission.hv"] / case.dx), "forward.hs") < 3e-3
    assert case.error(case.mask * case.in_mm.T(case["forward.hs"] / case.dx), "backprojection.hv") < 3e-3
