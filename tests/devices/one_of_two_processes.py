"""One of two processes with two devices each. Its arguments are its number, a free port and a folder."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from devices.problems import event_arrays, event_model, sinogram

import jaxpet as jp

number, address, folder = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", Path(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

# The other process's views are NaN here, so reading one of them would fail the run.
model, counts = sinogram(dense=True)
is_own = (np.arange(10) // 6 == number)[:, None]
counts, factors = (np.where(is_own, values, np.nan) for values in (counts, model.factors))
sharded = jp.shard(jp.EmissionModel(model.operator, background=0.5), factors=factors)
assert len(sharded.factors.addressable_shards) == 2 and len(sharded.factors.global_shards) == 4
images = {"sinogram": jp.osem(sharded, counts, 3, 2).image}

# A bad value in one process's share stops both.
counts[0, 0] = -1
with pytest.raises(ValueError, match="`counts` has negative"):
    jp.osem(sharded, counts, 3, 2)

*own, counts = (np.split(array, [120])[number] for array in event_arrays())
sharded = jp.shard(event_model(*own), own_events=True)
assert sharded.views == 202
images["events"] = jp.mlem(sharded, counts, 3).image
np.savez(folder / f"{number}.npz", **images)
