"""The folder's lock. tests/runs has two real runs that get in each other's way."""

import errno
import os

import pytest
from helpers import bright_or_dark, fit, flat

import coarsefine as cf
from coarsefine.runtime.files import locked

fcntl = pytest.importorskip("fcntl")


def test_a_folder_is_locked_only_while_it_is_held(tmp_path):
    with (
        locked(tmp_path / "new"),
        pytest.raises(cf.CoarsefineError, match="Another process"),
        locked(tmp_path / "new"),
    ):
        pass
    with locked(tmp_path / "new"):
        assert (tmp_path / "new/.lock").exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_used_without(number, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".lock").touch()  # As a killed run leaves it.
    assert fit(flat(), bright_or_dark(), steps=2, out=tmp_path, resume=True).steps == 2


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_finished_run_opens_in_a_read_only_folder(number, tmp_path, monkeypatch):
    how = {"train": bright_or_dark(), "steps": 2, "out": tmp_path, "resume": True}
    metrics = fit(flat(), **how).metrics
    refused = []

    def read_only(path, flags, *arguments, usual=os.open, **keywords):
        if str(path).startswith(str(tmp_path)) and flags & (os.O_WRONLY | os.O_RDWR):
            refused.append(os.path.basename(path))  # noqa: PTH119
            raise OSError(number, os.strerror(number))
        return usual(path, flags, *arguments, **keywords)

    monkeypatch.setattr(os, "open", read_only)
    assert fit(flat(seed=1), **how).metrics == metrics
    assert set(refused) == {".lock"}
