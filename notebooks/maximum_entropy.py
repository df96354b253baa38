# %% [markdown]
# # Constrained and Bayesian maximum entropy
#
# Gelman ("Constrained Maximum Entropy Methods in an Image Reconstruction Problem") compares two estimates.
# Maximum likelihood fits the counts as closely as it can. Maximum entropy takes the flattest image whose
# deviance is at most a bound. This is his small example: 4 x 4 pixels in a ring of four detectors.

# %%
import jax
import jax.numpy as jnp

import jaxpet as jp
from jaxpet.diagnostics import comparisons, em_path, maxent_frontier
from jaxpet.projectors import detector_ring

grid = jp.ImageGrid((4, 4), voxel_mm=50.0)
model = jp.EmissionModel(detector_ring(grid, detectors=4, radius_mm=100 * 2**0.5))
truth = jnp.full(grid.shape, 20.0).at[1:3, 1:3].set(100)
counts = model.sample(jax.random.key(0), truth)

# %% [markdown]
# The paper's bound is the number of bins. A bound of 0 gives its maximum-likelihood image: six bins can be
# fitted exactly by many images, and entropy breaks the tie.

# %%
results = {"max-ent": jp.maxent(model, counts, counts.size), "ML": jp.maxent(model, counts, 0)}
for name, result in results.items():
    found = comparisons(model, counts, result.image, truth)
    print(name, {column: round(float(value), 4) for column, value in found._asdict().items()})

# %% [markdown]
# ## The Bayesian method
#
# The counts say something about the expected counts, and nothing more about the image. So sample the
# expected counts from their posterior, and give each sample its image of most entropy. The posterior also
# suggests a bound: the deviance that it expects.

# %%
posterior = jp.uncertainty.sample_posterior(jax.random.key(1), model, counts, samples=300)
print(f"{posterior.effective_samples:.0f} effective samples, bound {posterior.expected_deviance:.1f}")
results["at the posterior mean"] = posterior.image_at_mean(model)
results["posterior deviation"] = posterior.images(model).image.std(axis=0)
jp.plot.compare(grid, truth=truth, **results)

# %% [markdown]
# With Gaussian data and one pixel for each bin, that bound has a closed form. It is 1 for each bin only when
# the data are well above 0.

# %%
for value in (-1.0, 0.0, 1.0, 3.0):
    print(f"y / sigma = {value:2.0f}: {jp.uncertainty.misfit_of_identity([value], sigma=1.0):.4f}")

# %% [markdown]
# ## Entropy against likelihood
#
# EM starts flat and gives up entropy for fit. No image with the same deviance has more entropy than the
# max-ent frontier. The error in the image is least early on, and then grows far faster than the error in the
# expected counts.

# %%
grid = jp.ImageGrid((32, 32), voxel_mm=7.0)
model = jp.EmissionModel(jp.projector(jp.ParallelBeam(views=48, bins=33, bin_mm=7.0), grid))
# Relative entropy to the truth is finite only if the truth is positive wherever the image is.
truth = (jp.phantoms.brain(grid).activity + 0.2) * model.field_of_view()
model = model.with_total_counts(1e5, truth, background_fraction=0.2)
counts = model.sample(jax.random.key(0), truth)

path = em_path(model, counts, 300, truth)
frontier = maxent_frontier(model, counts, path.deviance[jnp.array([1, 2, 4, 7, 10, 15, 25, 50, 100])], truth)
jp.plot.entropy_path(path, frontier)

# %% [markdown]
# ## The default bound
#
# One unit of deviance for each bin is wrong at low counts. By default `maxent` estimates the true image's
# deviance. Its merit is a defined image that needs no stopping rule, not a smaller error than EM's at the
# best iteration, which only the truth reveals.

# %%
result = jp.maxent(model, counts)
best = int(path.from_truth.argmin())
images = {"max-ent": result.image, f"EM, {best} iterations": jp.mlem(model, counts, best).image}
print(f"bound {result.bound:.0f} for {counts.size} bins, met in {result.pairs} projection pairs")
for name, image in images.items():
    print(f"{name}: error {jnp.linalg.norm(image - truth) / jnp.linalg.norm(truth):.1%}")
jp.plot.compare(grid, truth=truth, **images)
