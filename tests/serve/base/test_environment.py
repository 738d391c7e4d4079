import sys

import pytest

from serve.base.environment import get_cache_root


@pytest.mark.skipif(sys.platform != "linux", reason="the default is specific to each platform")
def test_cache_directory_precedence(monkeypatch, tmp_path):
    monkeypatch.delenv("LOWSIGHT_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_cache_root() == tmp_path / ".cache/lowsight"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert get_cache_root() == tmp_path / "xdg/lowsight"
    monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path / "explicit"))
    assert get_cache_root() == tmp_path / "explicit"
