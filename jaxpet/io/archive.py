"""Named arrays and their settings, in a NumPy `.npz` file with checksums and a format version."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpet.io.output import staged

# What NumPy, zipfile and json raise on bytes that are not what they expect.
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)

Settings = dict[str, str]
Arrays = dict[str, np.ndarray]


class Archive(NamedTuple):
    """A kind of file. `header` names the member that holds the version and the settings, as JSON."""

    header: str
    version: int
    writer: str
    remedy: str

    def write(self, path: Path, settings: Settings, arrays: Arrays, overwrite: bool) -> None:
        header = np.array(json.dumps({"version": self.version, "settings": settings}))
        with staged([path], overwrite) as drafts, drafts[path].open("wb") as file:
            np.savez(file, **{self.header: header}, **arrays)  # pyright: ignore[reportArgumentType]
            # Otherwise a power cut could keep the new name and lose the contents.
            file.flush()
            os.fsync(file.fileno())

    def read(self, path: Path) -> tuple[int, Settings, Arrays]:
        """The file's version, which may be an earlier one, its settings and its arrays."""
        with path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    # NumPy may stop short of a member's end, where its checksum is compared.
                    if (member := archive.testzip()) is not None:
                        raise ValueError(f"{member} fails its checksum")
                file.seek(0)
                with np.load(file, allow_pickle=False) as archive:
                    arrays = dict(archive)
                header = json.loads(str(arrays.pop(self.header)))
                version = header["version"]
                if version in range(1, self.version + 1):
                    return version, dict(header["settings"]), arrays
            except _DAMAGE as error:
                raise ValueError(
                    f"{path} is damaged, or was not written by {self.writer} ({error}). {self.remedy}"
                ) from error
        raise ValueError(
            f"{path} has format version {version}, but {self.version} is the latest known. Upgrade jaxpet."
        )
