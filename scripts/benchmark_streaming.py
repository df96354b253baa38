"""One OSEM pass over a time-of-flight sinogram on disk, against one subset on `parallelproj-core`.

The Discovery MI's 4.2e9 counts need 4.2 GB in the temporary folder. `--case brain` is a smaller scanner.
"""

import argparse
import dataclasses
import math
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.cases import CASES, Case, probe_images
from benchmarks.timing import difference, peak_gb, timed

import jaxpet as jp

MEAN_COUNT, BACKGROUND = 0.1, 0.02


def write_counts(path: Path, shape: tuple[int, ...]) -> np.memmap:
    """Poisson noise. Drawing every bin would take longer than the pass, so a pool of draws repeats."""
    pool = np.random.default_rng(0).poisson(MEAN_COUNT, 2**22 + 1).astype(np.uint8)
    with path.open("wb") as file:
        for first in range(0, math.prod(shape), len(pool)):
            file.write(pool[: math.prod(shape) - first].data)
    return np.memmap(path, np.uint8, "r", shape=shape)


def peer_subset(case: Case, model: jp.EmissionModel, counts: np.ndarray) -> tuple[float, float, float]:
    """The peer's seconds for one update and for its back projection, and how far its image is from ours."""
    from benchmarks.peer import Peer

    geometry, image = case.geometry(tof=True).subset(0, case.subsets), probe_images(case.grid)["noise"] / 100
    part, counts = model.subset(0, case.subsets), np.array(counts[..., :: case.subsets, :])
    sensitivity = part.sensitivity()
    ours = np.asarray(jp.em_step(part, counts, image, sensitivity))

    plain = Peer.of_sinogram(geometry, case.grid)
    image, sensitivity = plain.image(image), plain.image(np.asarray(sensitivity))
    counts, factors = plain.data(counts), plain.data(np.asarray(part.factors))

    def trial_seconds(peer: Peer) -> float:
        some = dataclasses.replace(peer, start=peer.start[0, ::4].copy(), end=peer.end[0, ::4].copy())
        return timed(lambda: some.pair(image))[1]

    peer = min(plain, dataclasses.replace(plain, tabulated=True), key=trial_seconds)
    ratio, forward_seconds = timed(lambda: factors * counts / (factors * peer.forward(image) + BACKGROUND))
    correction, back_seconds = timed(lambda: peer.back(ratio))
    theirs = image * correction / np.where(sensitivity > 0, sensitivity, 1)
    return forward_seconds + back_seconds, back_seconds, difference(ours, theirs.T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, default="dmi")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    case = CASES[options.case]
    geometry, rng = case.geometry(tof=True), np.random.default_rng(1)
    model = jp.EmissionModel(
        jp.projector(geometry, case.grid), 0.5 + rng.random(geometry.shape[1:], np.float32), BACKGROUND
    )
    with tempfile.TemporaryDirectory() as folder:
        counts = write_counts(Path(folder) / "counts", geometry.shape)
        result, seconds = timed(lambda: jp.streamed_osem(model, counts, case.subsets, 1, progress=False))
        print(f"{counts.size:.2e} bins in {case.subsets} subsets: {jp.Status(int(result.status)).name}")
        print(f"One pass, with compiling, reading and the sensitivities: {seconds:.1f} s")
        print(f"Peak memory: {peak_gb():.2f} GB", flush=True)
        if options.no_peer:
            return
        update, back, error = peer_subset(case, model, counts)
    each = seconds / case.subsets
    print(f"One subset: {each:.2f} s here, {update:.1f} s on the peer, which is given its sensitivity")
    print(f"Rate over the peer's: {update / each:.1f}")
    print(f"If the peer back projects once more, for its sensitivity: {(update + back) / each:.1f}")
    print(f"Relative L2 difference of the images after that subset: {error:.1e}")


if __name__ == "__main__":
    main()
