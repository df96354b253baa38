from pathlib import Path

import numpy as np
import pytest

import jaxpet as jp
from jaxpet.io.output import staged

GRID = jp.ImageGrid((2, 3, 4), 1.0)
ONES = np.ones(GRID.shape, np.float32)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("name", "existing"), [("a.hv", "a.hv"), ("a.hv", "a.v"), ("a.nii.gz", "a.nii.gz")])
def test_a_file_is_replaced_only_when_asked(tmp_path, name, existing):
    (tmp_path / existing).write_bytes(b"old")
    with pytest.raises(FileExistsError, match=rf"{existing} already exists.*overwrite"):
        jp.io.write_image(tmp_path / name, ONES, GRID)
    assert contents(tmp_path) == {existing: b"old"}
    jp.io.write_image(tmp_path / name, ONES, GRID, overwrite=True)
    np.testing.assert_array_equal(jp.io.read_image(tmp_path / name).values, ONES)
    assert set(contents(tmp_path)) <= {name, "a.v"}


def test_an_interrupted_write_changes_nothing(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), staged([tmp_path / "a", tmp_path / "b"], True) as drafts:
        drafts[tmp_path / "a"].write_bytes(b"new")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a": b"old"}


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    path = tmp_path / "a"
    with pytest.raises(FileExistsError), staged([path], False) as drafts:
        drafts[path].write_bytes(b"ours")
        path.write_bytes(b"theirs")
    assert contents(tmp_path) == {"a": b"theirs"}


def test_if_the_header_cannot_be_replaced_the_old_data_come_back(tmp_path, monkeypatch):
    jp.io.write_image(tmp_path / "a.hv", ONES, GRID)
    before, replace = contents(tmp_path), Path.replace

    def locked_header(source, target):
        if target.name == "a.hv":
            raise PermissionError("in use")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", locked_header)
    with pytest.raises(PermissionError):
        jp.io.write_image(tmp_path / "a.hv", 2 * ONES, GRID, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"), [("absent/a.nii", "does not exist"), ("a.png", "no image format")]
)
def test_a_name_that_cannot_work_is_refused(tmp_path, name, cause):
    with pytest.raises((OSError, ValueError), match=cause):
        jp.io.write_image(tmp_path / name, ONES, GRID)
