# %% [markdown]
# # How fast EM-ML converges
#
# Gregor, Olesen and Thomason ("On Convergence of the EM-ML Algorithm for PET Reconstruction", UT-CS-07-605,
# 2007) show that EM's misfit $K_k$, half the deviance, falls faster than $1/k$. That needs counts which some
# image fits exactly. For noisy counts it is true of the *excess* $E_k = K_k - K^*$ over the least misfit.
#
# The scan below has attenuation and 20% background. float64 resolves the small margins late in a run.

# %%
import jax
import jax.numpy as jnp

import jaxpet as jp
from jaxpet.diagnostics import check_convergence
from jaxpet.solvers import stopping

jax.config.update("jax_enable_x64", True)

grid = jp.ImageGrid((32, 32), voxel_mm=7.0)
phantom = jp.phantoms.brain(grid)
truth = phantom.activity.astype(jnp.float64)
A = jp.projector(jp.ParallelBeam(views=48, bins=33, bin_mm=7.0), grid)
model = jp.EmissionModel(A, factors=jp.attenuation_factors(A, phantom.mu))
model = model.with_total_counts(2e5, truth, background_fraction=0.2)

# %% [markdown]
# ## Consistent counts
#
# With the expected counts as data, $K^* = 0$ and the paper's own forms hold. A margin is an inequality's
# larger side minus its smaller.

# %%
consistent = check_convergence(model, model.mean(truth), iterations=2000, reference=truth)
print(consistent)
jp.plot.convergence(consistent)

# %% [markdown]
# ## Noisy counts
#
# Now $K_k$ levels off, $k K_k$ grows without bound, and the printed forms fail. The general ones still hold.
# o(1/k) is a statement about the limit: $k E_k$ stays level for hundreds of iterations before it falls.

# %%
counts = model.sample(jax.random.key(0), truth)
noisy = check_convergence(model, counts, iterations=2000)
print(noisy)
jp.plot.convergence(noisy)

# %% [markdown]
# They hold for every scan, not only this one.


# %%
def holds(key):
    return check_convergence(model, model.sample(key, truth), iterations=30).holds


print(jax.vmap(holds)(jax.random.split(jax.random.key(1), 8)))

# %% [markdown]
# ## When to stop
#
# The duality gap proves, without knowing $K^*$, that the deviance is near its least. A deviance target stops
# once the image explains the counts as well as the truth would: about 1 for each bin here, where the
# background gives every bin several counts. The first certifies the optimisation, not the image.

# %%
rules = {"certified": stopping.DualityGap(100.0), "discrepancy": stopping.DevianceTarget(counts.size)}
results = {name: jp.mlem(model, counts, iterations=10_000, stop=rule) for name, rule in rules.items()}
for name, result in results.items():
    error = jnp.linalg.norm(result.image - truth) / jnp.linalg.norm(truth)
    status = jp.Status(int(result.status)).name
    print(f"{name}: {status} after {result.iterations} iterations, error {error:.0%}")
jp.plot.compare(truth=phantom, **results)
