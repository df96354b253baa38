# %% [markdown]
# # What time of flight gains
#
# A scanner with time of flight (TOF) also measures where along its line each event happened, to a few
# centimetres. Reconstruct the same events with and without that.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import binary_erosion

import jaxpet as jp
from jaxpet.diagnostics.metrics import nrmse

grid = jp.ImageGrid((88, 88), voxel_mm=4.0)
phantom = jp.phantoms.nema(grid)
plain = jp.ParallelBeam(views=120, bins=88, bin_mm=4.0)
timed = plain.with_tof(jp.TOF.from_picoseconds(bins=31, bin_ps=80, fwhm_ps=210))

# %% [markdown]
# ## Simulate events
#
# A `Scan` holds everything but the events. In their histogram, a view is a blurred picture of the body.

# %%
scan = jp.listmode.Scan(timed, grid, mu=phantom.mu)
truth = phantom.activity * 2e5 / (scan.sensitivity * phantom.activity).sum()
events = scan.simulate(jax.random.key(0), truth)
counts = jp.listmode.histogram(events, timed)
jp.plot.sinogram(counts, timed)

# %% [markdown]
# ## Reconstruct with and without TOF
#
# The attenuation belongs to the whole line, so both models take the same factors.

# %%
factors = jp.attenuation_factors(jp.projector(plain, grid), phantom.mu)
with_tof = jp.EmissionModel(jp.projector(timed, grid), factors)
without_tof = jp.EmissionModel(jp.projector(plain, grid), factors)


def image_of(iterate):
    return iterate.image


runs = {
    "without TOF": np.asarray(jp.mlem(without_tof, counts.sum(axis=0), 40, record=image_of).history),
    "with TOF": np.asarray(jp.mlem(with_tof, counts, 40, record=image_of).history),
}
jp.plot.compare(grid, truth=truth, **{f"{name}, 4 iterations": run[3] for name, run in runs.items()})

# %% [markdown]
# TOF converges in fewer iterations, and reaches a given contrast with less noise. Each dot is an iteration.

# %%
# Away from every edge, so that blur does not count as noise.
background = binary_erosion(phantom.regions["background"], iterations=6)
figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharex=True)
for axis, region in zip(axes, ("sphere_22mm", "lung"), strict=True):
    inside = np.asarray(phantom.regions[region])
    true_contrast = float(phantom.activity[inside].mean()) - 1
    for name, run in runs.items():
        level = run[:, background].mean(axis=1)
        contrast = (run[:, inside].mean(axis=1) / level - 1) / true_contrast
        axis.plot(run[:, background].std(axis=1) / level, contrast, ".-", label=name)
    axis.set(title=region, xlabel="background noise (SD / mean)", ylabel="contrast recovery")
axes[0].legend()

# %% [markdown]
# ## The same from the list
#
# List-mode EM never forms the sinogram, and gives the same image. It pays when bins far outnumber events.

# %%
listed = jp.mlem(scan.model(events), events.counts, iterations=4)
print(f"{len(events)} events in {counts.size} bins")
difference = nrmse(listed.image, runs["with TOF"][3])
print(f"relative difference from sinogram EM: {difference:.1e}")
