# %% [markdown]
# # Bias and variance of EM, MAP and maximum entropy
#
# Each method has one knob that trades bias for noise: the number of iterations, the prior's weight, and the
# bound on the deviance. `replicate_study` measures both by reconstructing many simulated scans. All studies
# here use one key, so the methods see the same scans.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxpet as jp
from jaxpet.uncertainty import replicate_study

grid = jp.ImageGrid((40, 40), voxel_mm=5.0)
phantom = jp.phantoms.brain(grid)
truth, head = phantom.activity, np.asarray(phantom.mu) > 0
A = jp.projector(jp.ParallelBeam(views=48, bins=41, bin_mm=5.0), grid)
model = jp.EmissionModel(A, factors=jp.attenuation_factors(A, phantom.mu))
model = model.with_total_counts(2e5, truth, background_fraction=0.2)


def study(estimator, **options):
    regions = {"lesion": phantom.regions["hot_lesion"]}
    return replicate_study(jax.random.key(0), model, truth, estimator, 32, regions=regions, **options)


# %% [markdown]
# ## Three studies
#
# EM records its image after each iteration, so one study covers its whole curve. The other two take a study
# for each setting. Settings that are arrays do not recompile.

# %%
em = study(jp.mlem, iterations=100, record=lambda it: it.image).history

betas = [10, 3, 1, 0.3]
maps = [study(jp.map_estimate, prior=jp.priors.RelativeDifference(grid, b, epsilon=0.01)) for b in betas]

bounds_per_bin = [1.5, 1.1, 0.9, 0.8]
bins = np.prod(A.out_shape)
maxents = [study(jp.maxent, deviance=jnp.float32(bound * bins)) for bound in bounds_per_bin]

# %% [markdown]
# ## The trade-off
#
# Lower and further left is better, and on this coarse grid the three methods lie close together. On the left
# are root-mean-square figures over the head. On the right is the mean of the 12 mm lesion, which every method
# underestimates until it is allowed more noise.


# %%
def stacked(studies):
    return jax.tree.map(lambda *values: np.stack(values), *studies)


def over_head(images):
    """The root mean square of each image, in % of the truth's."""
    return 100 * np.sqrt(
        (np.asarray(images)[:, head] ** 2).mean(axis=1) / (np.asarray(truth)[head] ** 2).mean()
    )


curves = {"EM": em, "MAP": stacked(maps), "max-ent": stacked(maxents)}
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, curve in curves.items():
    lesion, marker = curve.regions["lesion"], "" if name == "EM" else "o"
    left.plot(over_head(curve.std), over_head(curve.bias), marker=marker, label=name)
    right.plot(100 * lesion.std / lesion.truth, -100 * lesion.bias / lesion.truth, marker=marker)
left.set(title="voxels of the head", xlabel="standard deviation (%)", ylabel="bias (%)", ylim=(0, 40))
right.set(title="mean of the lesion", xlabel="standard deviation (%)", ylabel="underestimate (%)")
left.legend(frameon=False)
plt.show()

# %% [markdown]
# ## Each method at its least error
#
# Choosing the setting by the true error is possible only in a simulation. The bias maps show lost edges; with
# 32 scans they also hold noise of `standard_error`, a sixth of the standard deviation.

# %%
settings = {"EM": range(1, 101), "MAP": betas, "max-ent": bounds_per_bin}
best = {}
for name, curve in curves.items():
    errors = np.hypot(over_head(curve.bias), over_head(curve.std))
    best[name] = errors.argmin()
    print(f"{name}: {errors.min():.1f}% at {settings[name][best[name]]}")
jp.plot.compare(grid, **{f"bias of {name}": curves[name].bias[at] for name, at in best.items()})

# %%
jp.plot.compare(grid, **{f"std of {name}": curves[name].std[at] for name, at in best.items()})

# %% [markdown]
# ## From one scan
#
# A real study has one scan and no truth. The bootstrap resamples that scan, and gives the noise but not the
# bias.

# %%
counts = model.sample(jax.random.key(1), truth)
resampled = jp.uncertainty.bootstrap(jax.random.key(2), model, counts, jp.mlem, 32, iterations=20)
jp.plot.compare(grid, std_of_32_scans=em.std[19], std_by_bootstrap=resampled.std)
