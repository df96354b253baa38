import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp

SMALL = functools.partial(jp.nn.ConvNet, width=2, depth=2)


@pytest.fixture(scope="module")
def build(randomised):
    return lambda kind=jp.nn.UnrolledEM, **options: randomised(kind, 2, **{"network": SMALL} | options)


@pytest.fixture(scope="module")
def saved(build, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "net.weights"
    jp.nn.save(str(path), build())
    return path


def same(a, b):
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


def test_round_trip_uses_exactly_the_given_name(saved, build):
    assert same(jp.nn.load(saved, build(size=0)), build())
    assert list(saved.parent.iterdir()) == [saved]


def test_any_pytree_keeps_its_types(tmp_path):
    tree = {
        "weight": jnp.asarray(np.array([1.5, -2], jnp.bfloat16)),
        "step": jnp.int32(7),
        "act": jax.nn.relu,
    }
    jp.nn.save(tmp_path / "tree", tree)
    blank = jax.tree.map(lambda leaf: np.zeros_like(leaf) if eqx.is_array(leaf) else leaf, tree)
    assert eqx.tree_equal(jp.nn.load(tmp_path / "tree", blank), tree)
    with pytest.raises(ValueError, match="is relu in the file, but gelu"):
        jp.nn.load(tmp_path / "tree", blank | {"act": jax.nn.gelu})


def test_replaces_a_file_only_when_asked_and_never_with_nan(tmp_path, build):
    path = tmp_path / "net.npz"
    jp.nn.save(path, build())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jp.nn.save(path, build(size=1))
    with pytest.raises(ValueError, match="not finite"):
        jp.nn.save(path, build(size=np.nan), overwrite=True)
    assert same(jp.nn.load(path, build(size=0)), build())
    jp.nn.save(path, build(size=1), overwrite=True)
    assert same(jp.nn.load(path, build(size=0)), build(size=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": jp.nn.LearnedPrimalDual}, "is UnrolledEM in the file, but LearnedPrimalDual"),
        ({"network": functools.partial(SMALL, width=3)}, r"shape \(4, 216, 2\) in the file"),
        ({"network": functools.partial(SMALL, depth=3)}, "another architecture"),
    ],
)
def test_another_architecture_is_named(saved, build, change, message):
    with pytest.raises(ValueError, match=message):
        jp.nn.load(saved, build(**change))


@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_damage_never_gives_wrong_weights(saved, build, tmp_path_factory, place, cut):
    content, path, net = bytearray(saved.read_bytes()), tmp_path_factory.mktemp("damaged") / "net", build()
    index = int(place * len(content))
    content[index] ^= 0x10
    path.write_bytes(content[:index] if cut else content)
    try:
        loaded = jp.nn.load(path, jax.tree.map(np.zeros_like, net))
    except ValueError as error:
        assert "is damaged" in str(error)
    else:
        assert not cut and same(loaded, net)


def test_foreign_newer_and_missing_files_are_named(tmp_path, build):
    np.savez(tmp_path / "foreign.npz", x=np.ones(3))
    np.savez(tmp_path / "newer.npz", jaxpet_weights=json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="was not written by"):
        jp.nn.load(tmp_path / "foreign.npz", build())
    with pytest.raises(ValueError, match="format version 2"):
        jp.nn.load(tmp_path / "newer.npz", build())
    with pytest.raises(FileNotFoundError):
        jp.nn.load(tmp_path / "missing.npz", build())
