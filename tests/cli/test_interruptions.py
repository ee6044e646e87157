"""A command that is interrupted, killed or out of disk space can simply be run again."""

import errno
import itertools
import os

import pytest


def full_disk():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (full_disk, 1)])
@pytest.mark.parametrize("files_written", range(4))
def test_init_runs_again(lakewright, monkeypatch, fault, status, files_written):
    calls = itertools.count()

    def fail_in_time(descriptor):
        if next(calls) == files_written:
            raise fault()

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_in_time)
        lakewright("init", status=status)

    lakewright("init")
    lakewright("validate")
