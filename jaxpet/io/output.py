"""Output that appears whole or not at all, and replaces a file only when asked."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path


def check_writable(paths: Sequence[Path], overwrite: bool) -> None:
    """Raise unless all of `paths` can be written. Call it before a long run, so that no result is lost."""
    for path in paths:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"The folder of {path} does not exist. Create it first.")
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(
                f"{path} already exists. Choose another name, or replace it with `overwrite=True` "
                "(--overwrite on the command line)."
            )
        if not os.access(path.parent, os.W_OK | os.X_OK):
            raise PermissionError(f"The folder of {path} is read-only. Write somewhere else.")


@contextlib.contextmanager
def staged(paths: Sequence[Path], overwrite: bool) -> Iterator[dict[Path, Path]]:
    """Map each path to a draft of the same name, and move all drafts into place if the block succeeds."""
    check_writable(paths, overwrite)
    with contextlib.ExitStack() as cleanup:
        # A rename is atomic only within one file system, so drafts lie beside their targets.
        folders = {
            parent: Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".jaxpet-", dir=parent)))
            for parent in {path.parent for path in paths}
        }
        drafts = {path: folders[path.parent] / path.name for path in paths}
        yield drafts
        check_writable(paths, overwrite)
        # A header and its data belong together: if one move fails, the earlier ones are undone.
        with contextlib.ExitStack() as undo:
            for path, draft in drafts.items():
                if len(drafts) > 1 and os.path.lexists(path):
                    undo.callback(os.replace, path.replace(draft.with_name(f"{draft.name}~")), path)
                undo.callback(os.replace, draft.replace(path), draft)
            undo.pop_all()
