import subprocess
import sys

import pytest
from media import run_unprivileged

from serve import LowsightError
from serve.base.files import create_directory_atomically, require_empty_directory

WRITER_SCRIPT = """
import sys
from pathlib import Path
from serve.base.files import create_directory_atomically

with create_directory_atomically(Path(sys.argv[1])) as directory:
    (directory / "first").write_text("1")
    print(flush=True)
    sys.stdin.read()
"""


def list_tree(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def test_empty_directory_in_read_only_parent_is_filled(tmp_path):
    out = tmp_path / "parent/out"
    out.mkdir(parents=True)
    out.parent.chmod(0o555)
    result = run_unprivileged("-c", WRITER_SCRIPT, out)
    assert result.returncode == 0, result.stderr
    assert list_tree(out.parent) == ["out", "out/first"]


@pytest.mark.parametrize("exists", [False, True])
def test_staging_directory_is_locked_while_in_use_and_removed_when_stale(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        with pytest.raises(LowsightError, match="Another command"), create_directory_atomically(out):
            pass
        assert list(tmp_path.rglob("first"))
        first.kill()
    require_empty_directory(out)
    with create_directory_atomically(out) as directory:
        (directory / "second").write_text("2")
    assert list_tree(tmp_path) == ["out", "out/second"]


@pytest.mark.parametrize("exists", [False, True])
def test_failure_removes_staging_directory(tmp_path, exists):
    with pytest.raises(KeyError), create_directory_atomically(tmp_path if exists else tmp_path / "out") as directory:
        (directory / "half").touch()
        raise KeyError
    assert list_tree(tmp_path) == []
