import sys

import pytest

from fnlib.bisector._command import api, shell


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Run in an empty directory, with a private cache, and undo the CLI's change to `sys.path`."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    if not api.can_monitor_writes():  # The tests' commands write only to temporary directories.
        monkeypatch.setattr(api, "can_monitor_writes", lambda: True)
        monkeypatch.setattr(shell, "start_monitored", lambda start_process, _: start_process())
    return directory
