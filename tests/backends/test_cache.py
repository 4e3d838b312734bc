import pytest

from graphdsl.backends.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDSL_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_a_binary_is_built_once_for_each_source_and_toolchain(folder):
    assert cached("a", ".ll", "one", lambda: b"first") == b"first"
    assert cached("a", ".ll", "one", lambda: b"second") == b"first"
    assert cached("a", ".ll", "two", lambda: b"third") == b"third"
    assert cached("b", ".ll", "one", lambda: b"fourth") == b"fourth"
    assert sorted(path.read_text() for path in folder.glob("*.ll")) == ["a", "a", "b"]


@pytest.mark.parametrize("keep", [0, 10, -1])
def test_a_truncated_entry_is_built_again(folder, keep):
    cached("a", ".ll", "one", lambda: b"first")
    (entry,) = folder.glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:keep])
    assert cached("a", ".ll", "one", lambda: b"second") == b"second"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file where the folder should be")
    assert cached("a", ".ll", "one", lambda: b"first") == b"first"
