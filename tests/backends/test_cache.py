import pytest

from graphdsl.backends.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDSL_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_a_binary_is_built_once_for_each_key(folder):
    assert cached("a one", ".ll", lambda: "a", lambda source: b"first") == b"first"
    assert cached("a one", ".ll", lambda: "a", lambda source: b"second") == b"first"
    assert cached("a two", ".ll", lambda: "a", lambda source: b"third") == b"third"
    assert cached("b one", ".ll", lambda: "b", lambda source: b"fourth") == b"fourth"
    assert sorted(path.read_text() for path in folder.glob("*.ll")) == ["a", "a", "b"]


@pytest.mark.parametrize("keep", [0, 10, -1])
def test_a_truncated_entry_is_built_again(folder, keep):
    cached("a one", ".ll", lambda: "a", lambda source: b"first")
    (entry,) = folder.glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:keep])
    assert cached("a one", ".ll", lambda: "a", lambda source: b"second") == b"second"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file where the folder should be")
    assert cached("a one", ".ll", lambda: "a", lambda source: b"first") == b"first"
