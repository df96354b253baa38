"""Time the histogramming of 10 million mMR events, beside STIR's `lm_to_projdata` if that is on the PATH.

Each reads the list, histograms its prompts in span 11 and writes them as Interfile; we count the delayed
events too. The events are random lines through the middle of the field of view.
"""

import os
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxpet as jp

EVENTS, WORDS_FOR_A_MS = 10**7, 400
HEADER = """!INTERFILE:=
!originating system:=2008
%SMS-MI header name space:=PETLINK bin address
%SMS-MI version number:=3.4
!data offset in bytes:=0
name of data file:={name}.l
!type of data:=PET
isotope name:=F-18
%patient orientation:=HFS
PET data type:=Emission
data format:=CoincidenceList
number of rings:=64
image duration (sec):=900
%total listmode word counts:={words}
%LM event and tag words format (bits):=32
%axial compression:=1
%maximum ring difference:=60
%number of projections:=344
%number of views:=252
%number of segments:=11
%segment table:={{127,115,115,93,93,71,71,49,49,27,27}}
"""
STIR_PARAMETERS = """lm_to_projdata Parameters :=
input file := long.l.hdr
output filename prefix := stir
template_projdata := ours.hs
store prompts := 1
store delayeds := 0
END :=
"""


def write_list(folder: Path, name: str, events: int) -> Path:
    rng = np.random.default_rng(0)
    radial = rng.normal(172, 40, events).clip(0, 343).astype(np.uint32)
    words = rng.integers(0, 4084 * 252, events, np.uint32) * 344 + radial
    words[rng.random(events) < 0.85] += 2**30
    before = np.arange(0, events, WORDS_FOR_A_MS)
    words = np.insert(words, before, 2**31 + np.arange(len(before)))
    words.astype("<u4").tofile(folder / f"{name}.l")
    (folder / f"{name}.l.hdr").write_text(HEADER.format(name=name, words=len(words)))
    return folder / f"{name}.l.hdr"


def histogram(path: Path) -> jp.io.Sinogram:
    scan = jp.io.read_listmode(path)
    return scan.histogram(scan.geometry(span=11))


def convert(path: Path) -> None:
    sinogram = histogram(path)
    jp.io.write_sinogram(path.with_name("ours.hs"), sinogram.values, sinogram.geometry, overwrite=True)


def timed(name: str, function: Callable[[], Any], repeats: int) -> float:
    """Print the median wall and CPU time, and return the former."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter(), sum(os.times()[:4])
        function()
        times.append((time.perf_counter() - start[0], sum(os.times()[:4]) - start[1]))
    wall, cpu = np.median(times, axis=0)
    print(f"| {name} | {wall:.2f} | {cpu:.2f} |", flush=True)
    return wall


def working_mb(path: Path) -> float:
    """The most memory that histogramming holds, besides the two sinograms."""
    tracemalloc.start()
    sinogram = histogram(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - 2 * sinogram.values.nbytes) / 1e6


def main(folder: Path) -> None:
    short, long = write_list(folder, "short", EVENTS // 10), write_list(folder, "long", EVENTS)
    print("| Run | Wall time (s) | CPU time (s) |\n|---|---|---|")
    timed("jaxpet, without writing", lambda: histogram(long), 3)
    ours = timed("jaxpet", lambda: convert(long), 3)
    if shutil.which("lm_to_projdata"):
        (folder / "stir.par").write_text(STIR_PARAMETERS)
        command = ["lm_to_projdata", "stir.par"]
        theirs = timed(
            "STIR", lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True), 1
        )
        same = np.array_equal(
            *(jp.io.read_sinogram(folder / n).values for n in ("ours.hs", "stir_f1g1d0b0.hs"))
        )
        print(f"\nSTIR / jaxpet: {theirs / ours:.1f}. The sinograms {'are identical' if same else 'DIFFER'}.")
    else:
        print("\nSTIR's lm_to_projdata is not on the PATH.")
    print(
        f"Working memory: {working_mb(short):.1f} MB for 1 million events, {working_mb(long):.1f} MB for 10."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
