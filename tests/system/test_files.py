import sys

import pytest

from localspec.plugin import open_atomic


def test_open_atomic_replaces_the_file_only_when_the_block_ends(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with open_atomic(path) as stream:
        stream.write(b"new")
        stream.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_open_atomic_deletes_its_temporary_file_after_an_exception(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_a_secret_file_is_readable_only_by_its_owner(tmp_path):
    with open_atomic(tmp_path / "file", secret=True):
        pass
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
