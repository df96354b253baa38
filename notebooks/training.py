# %% [markdown]
# # Training a network
#
# Train an unrolled EM on random phantoms, and try it on a brain that it has never seen. The images here are
# coarse and the training is short; `scripts/train_unrolled.py` does the same at full size.
#
# Random phantoms are drawn inside compiled code, so there is no data set to store.

# %%
import functools
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxpet as jp
from jaxpet.diagnostics import psnr

grid = jp.ImageGrid((48, 48), voxel_mm=4.5)
A = jp.projector(jp.ParallelBeam(views=48, bins=49, bin_mm=4.5), grid)

phantoms = [jp.phantoms.random_phantom(jax.random.key(seed), grid) for seed in range(1, 5)]
jp.plot.compare(**{f"phantom_{number}": phantom for number, phantom in enumerate(phantoms, 1)})

# %% [markdown]
# ## Simulate and score
#
# Each phantom has its own attenuation, so each scan has its own model. They all share the projector `A`,
# which `vmap` then runs once for a whole batch.


# %%
def simulate(key, phantom):
    model = jp.EmissionModel(A, factors=jp.attenuation_factors(A, phantom.mu))
    model = model.with_total_counts(3e5, phantom.activity, background_fraction=0.2)
    return model, model.sample(key, phantom.activity)


def score(net, key):
    phantom_key, scan_key = jax.random.split(key)
    phantom = jp.phantoms.random_phantom(phantom_key, grid)
    return psnr(net(*simulate(scan_key, phantom), checkpoint=False).image, phantom.activity)


# %% [markdown]
# ## Train
#
# A network is an Equinox module, so Optax trains it. Before training, its iterations are EM's.
# Muon suits short runs. It works on matrices, and the first axis of each weight counts the iterations.

# %%
small = functools.partial(jp.nn.ConvNet, width=24, depth=3)
untrained = jp.nn.UnrolledEM(
    grid.ndim, 3, network=small, start_iterations=3, start_subsets=12, key=jax.random.key(0)
)
steps, batch = 300, 2
matrices = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
optimiser = optax.contrib.muon(
    optax.linear_schedule(0.04, 0, steps),
    beta=0.8,
    muon_weight_dimension_numbers=lambda net: jax.tree.map(lambda w: matrices if w.ndim == 3 else None, net),
)


@eqx.filter_jit
def train_step(net, moments, key):
    def loss(net):
        return -jax.vmap(score, (None, 0))(net, jax.random.split(key, batch)).mean()

    value, gradient = eqx.filter_value_and_grad(loss)(net)
    updates, moments = optimiser.update(gradient, moments, net)
    return eqx.apply_updates(net, updates), moments, -value


net, moments, scores = untrained, optimiser.init(untrained), []
for key in jax.random.split(jax.random.key(10), steps):
    net, moments, value = train_step(net, moments, key)
    scores.append(value)

plt.plot(np.arange(20, steps + 1, 20), np.reshape(scores, (-1, 20)).mean(axis=1))
plt.gca().set(xlabel="step", ylabel="PSNR in dB, mean of 20 steps")
plt.show()

# %% [markdown]
# ## Save and load
#
# Loading needs a network of the same architecture, and says what differs if it is not.

# %%
with tempfile.TemporaryDirectory() as folder:
    jp.nn.save(Path(folder, "net.npz"), net)
    net = jp.nn.load(Path(folder, "net.npz"), like=untrained)

# %% [markdown]
# ## Compare with EM
#
# EM is given the stopping point and post-filter closest to the truth, which no real study could know.
# A few seconds of training put the network level with it, or a little ahead.

# %%
brain = jp.phantoms.brain(grid)
filters = [jp.GaussianBlur(grid, fwhm_mm) for fwhm_mm in (0, 4, 5, 6)]


@jax.jit
def reconstruct(key, phantom):
    model, counts = simulate(key, phantom)
    history = jp.mlem(model, counts, 80, record=lambda it: [blur(it.image) for blur in filters]).history
    candidates = jax.numpy.concatenate(history)
    best = candidates[jax.vmap(psnr, (0, None))(candidates, phantom.activity).argmax()]
    return best, net(model, counts).image


unseen = {f"random {number}": phantom for number, phantom in enumerate(phantoms, 1)} | {"brain": brain}
for name, phantom in unseen.items():
    bare = jp.phantoms.Phantom(phantom.activity, phantom.mu, grid, {})
    em, learned = reconstruct(jax.random.key(20), bare)
    print(f"{name}: best EM {psnr(em, bare.activity):.1f} dB, network {psnr(learned, bare.activity):.1f} dB")
    if name in ("random 1", "brain"):
        jp.plot.compare(truth=phantom, best_em=em, network=learned)
plt.show()
