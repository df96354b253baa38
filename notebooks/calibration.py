# %% [markdown]
# # Calibrating by gradient
#
# Every number in a model can be differentiated, so it can be fitted. This notebook finds a scanner's
# resolution from a phantom scan, tunes a reconstruction by differentiating through it, and measures how a
# head moved.

# %%
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxpet as jp

grid = jp.ImageGrid((64, 64), voxel_mm=3.5)
A = jp.projector(jp.ParallelBeam(views=64, bins=65, bin_mm=3.5), grid)
phantom = jp.phantoms.brain(grid)


def model_of(operator, mu):
    return jp.EmissionModel(operator, factors=8 * jp.attenuation_factors(A, mu), background=100.0)


def scan(seed, model, activity):
    return np.random.default_rng(seed).poisson(model.mean(activity))


def descend(loss, start, steps, rate):
    """Adam with a decaying step. Returns the parameters after each step."""
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, steps), b1=0.6)

    def step(carry, _):
        value, state = carry
        change, state = optimiser.update(jax.grad(loss)(value), state)
        return (value + change, state), value + change

    return jax.lax.scan(step, (start, optimiser.init(start)), length=steps)[1]


# %% [markdown]
# ## The width of the blur
#
# The scanner blurs by 6 mm. With a known phantom, the most likely width is the one of least deviance.


# %%
def blurring(fwhm_mm):
    return model_of(A @ jp.GaussianBlur(grid, fwhm_mm), phantom.mu)


counts = scan(0, blurring(6.0), phantom.activity)
widths = descend(lambda w: jp.deviance(counts, blurring(w).mean(phantom.activity)), jnp.float32(3), 40, 0.5)
print(f"{counts.sum():,} counts give a width of {widths[-1]:.2f} mm")

# %% [markdown]
# ## Through the reconstruction
#
# The width that gives the best *image* after 80 iterations of EM need not be the true one. Its gradient
# passes through all the iterations.


# %%
@jax.jit
def reconstruct(fwhm_mm):
    return jp.mlem(blurring(fwhm_mm), counts, iterations=80).image


tuned = descend(lambda w: jp.diagnostics.nrmse(reconstruct(w), phantom.activity), jnp.float32(3), 20, 0.5)
images = {f"modelled as {w:.1f} mm": reconstruct(jnp.float32(w)) for w in (0, tuned[-1], 10)}
for name, image in images.items():
    print(f"{name}: error {jp.diagnostics.nrmse(image, phantom.activity):.1%}")
jp.plot.compare(truth=phantom, **images)

# %% [markdown]
# ## Motion between two scans
#
# The head shifts by 3 mm and turns by 2 degrees, and its attenuation moves with it. The fit moves the first
# scan's reconstruction until it explains the second scan's counts; it never sees the true activity.


# %%
def moving(pose):
    motion = jp.RigidMotion(grid, shift_mm=pose[:2], angles_deg=pose[2])
    return model_of(A @ jp.GaussianBlur(grid, 6.0) @ motion, motion(phantom.mu))


true_pose = jnp.array([1.8, -2.4, 2.0])
second, first_image = scan(1, moving(true_pose), phantom.activity), reconstruct(jnp.float32(6))
poses = descend(lambda pose: jp.deviance(second, moving(pose).mean(first_image)), jnp.zeros(3), 50, 0.4)
print("found {:.2f} mm, {:.2f} mm and {:.2f} degrees".format(*poses[-1]), "for", true_pose)
path = dict(zip(("y shift (mm)", "x shift (mm)", "angle (degrees)"), poses.T, strict=True))
jp.plot.history(fitted=path, true={name: jnp.full(50, true_pose[i]) for i, name in enumerate(path)})

# %% [markdown]
# With the motion in its model, the second scan is reconstructed where the head first was. Without it, the
# difference from the first image shows the shifted edges.


# %%
@jax.jit
def difference(pose):
    return jp.mlem(moving(pose), second, iterations=80).image - first_image


jp.plot.compare(grid, motion_ignored=difference(jnp.zeros(3)), motion_modelled=difference(poses[-1]))
