# %% [markdown]
# # Quick start
#
# Simulate a brain scan, reconstruct it, and repeat the experiment many times in one call.
#
# A phantom has an activity, an attenuation map and named regions. Lengths are in mm.

# %%
import jax

import jaxpet as jp

grid = jp.ImageGrid((128, 128), voxel_mm=2.0)
phantom = jp.phantoms.brain(grid)
jp.plot.compare(activity=phantom)

# %% [markdown]
# ## Simulate a scan
#
# A projector is a linear operator, and `@` composes it with the scanner's blur. A model turns an image into
# expected counts; this one is scaled to give a million.

# %%
geometry = jp.ParallelBeam(views=180, bins=185, bin_mm=2.0)
A = jp.projector(geometry, grid)
blur = jp.GaussianBlur(grid, fwhm_mm=4.0)
model = jp.EmissionModel(A @ blur, factors=jp.attenuation_factors(A, phantom.mu))
model = model.with_total_counts(1e6, phantom.activity)

counts = model.sample(jax.random.key(0), phantom.activity)
jp.plot.sinogram(counts, geometry)

# %% [markdown]
# ## Reconstruct
#
# One OSEM pass over 10 subsets goes about as far as 10 iterations of EM-ML.

# %%
em = jp.mlem(model, counts, iterations=50)
osem = jp.osem(model, counts, subsets=10, iterations=5, record=lambda iterate: iterate.log_likelihood)
jp.plot.compare(truth=phantom, em=em, osem=osem)

# %%
jp.plot.history(em=em, osem=osem, ylabel="log-likelihood")

# %% [markdown]
# ## Repeat the experiment
#
# Models and solvers are pure functions, so `jax.vmap` simulates and reconstructs many scans at once.


# %%
def scan_and_reconstruct(key):
    return jp.mlem(model, model.sample(key, phantom.activity), iterations=50).image


images = jax.vmap(scan_and_reconstruct)(jax.random.split(jax.random.key(1), 32))
jp.plot.compare(truth=phantom, one_scan=images[0], mean_of_32_scans=images.mean(axis=0))

# %% [markdown]
# The spread over replicates is the noise. The bias is blur that 50 iterations have not yet undone.

# %%
for name in ("grey_matter", "white_matter", "hot_lesion", "cold_lesion"):
    region = phantom.regions[name]
    means = images[:, region].mean(axis=1)
    truth = phantom.activity[region].mean()
    print(f"{name:<13} truth {truth:.2f}, estimate {means.mean():.2f} +- {means.std(ddof=1):.2f}")

# %% [markdown]
# ## Differentiate
#
# Gradients pass through a whole reconstruction. This one shows which bins the hot lesion's uptake depends on.


# %%
def lesion_uptake(counts):
    return jp.mlem(model, counts, iterations=20).image[phantom.regions["hot_lesion"]].mean()


jp.plot.sinogram(jax.grad(lesion_uptake)(counts), geometry)
