"""Run notebooks, and the Python blocks of Markdown pages, each file in its own process and an empty folder.

A block that needs the reader's own files follows the line `<!-- not run -->`, and is only compiled.
"""

import concurrent.futures
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCK = re.compile(r"^(<!-- not run -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def source_of(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        return text
    blocks = BLOCK.findall(text)
    for _, code in blocks:
        compile(code, path, "exec")
    return "\n".join(code for skipped, code in blocks if not skipped)


def passes(path: Path) -> bool:
    start = time.perf_counter()
    # Matplotlib finds many faults only when it draws.
    draw = "\nimport matplotlib.pyplot as plt\nfor n in plt.get_fignums(): plt.figure(n).canvas.draw()"
    source = source_of(path)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", source + (draw if "plot" in source else "")]
        run = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, env=os.environ | {"MPLBACKEND": "agg"}
        )
    print(f"{path}: {time.perf_counter() - start:.0f} s", run.stderr if run.returncode else "", flush=True)
    return run.returncode == 0


if __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(passes, map(Path, sys.argv[1:])))))
