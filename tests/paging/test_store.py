"""The host is finite, and a temporary file leaves nothing behind."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial

import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.optimizer import SGD

from fastai_memrecover import OOMBackoff
from fastai_memrecover.core import host
from fastai_memrecover.paging.store import FileStore, PinnedStore, StoreFull

from cards import FailOnce
from learners import assert_same, convnet, make_learner

pytestmark = [pytest.mark.paging, pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")]
MIB = 2**20
GROUPS = {
    "version 2": ("0::/pod/notebook", "pod", {"memory.max": 900 * MIB, "memory.current": 800 * MIB}, "inactive_file"),
    "version 1": (
        "5:cpu:/\n4:memory:/docker/unseen",
        "memory",
        {"memory.limit_in_bytes": 900 * MIB, "memory.usage_in_bytes": 800 * MIB},
        "total_inactive_file",
    ),
}


@pytest.mark.parametrize("membership, folder, files, idle", GROUPS.values(), ids=GROUPS)
def test_a_containers_limit_counts(membership, folder, files, idle, tmp_path, monkeypatch, request):
    (tmp_path / folder / "notebook").mkdir(parents=True)
    files = files | {"memory.stat": f"anon 1\n{idle} {50 * MIB}", "notebook/memory.max": "max"}
    for name, value in files.items():
        (tmp_path / folder / name).write_text(f"{value}\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("fastai_memrecover.paging.store.free_pinned_memory", lambda: None)
    host._limited_groups.cache_clear()
    request.addfinalizer(host._limited_groups.cache_clear)
    assert host.host_room() == 150 * MIB
    with pytest.raises(StoreFull, match="the host's RAM has 0 MiB for a tensor of 200 MiB"):
        PinnedStore(torch.device("cuda")).new(200 * MIB)


def test_a_killed_process_leaves_no_file(tmp_path):
    code = """
import os, signal, torch
from fastai_memrecover.paging.store import FileStore
held = FileStore(torch.device("cpu")).new(2**22).fill_(1)
os.kill(os.getpid(), signal.SIGKILL)
"""
    (folder := tmp_path / "temporary").mkdir()
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(folder)})
    assert result.returncode == -signal.SIGKILL and not [each for each in folder.rglob("*") if each.is_file()]


def test_a_full_disk_gives_a_clear_error(monkeypatch):
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", partial(open, "/dev/full", "wb"))
    with pytest.raises(StoreFull, match="the temporary folder has") as raised:
        FileStore(torch.device("cpu")).new(MIB)
    assert raised.value.__cause__.errno == errno.ENOSPC


def test_a_disk_that_fills_up_in_a_fit_loses_no_batch(always_paging, monkeypatch):
    def fill(callback):
        if callback.iter == 1:
            monkeypatch.setattr(tempfile, "NamedTemporaryFile", partial(open, "/dev/full", "wb"))

    always_paging(room=2**17)
    (stock := make_learner(convnet)).fit(1)
    learn = make_learner(convnet, cbs=[OOMBackoff, FailOnce("backward", [0]), Callback(before_batch=fill)])
    learn.fit(1)
    assert [
        ("host" in change.plan, change.batch) for change in learn.oom_backoff.history if change.failed_attempts
    ] == [(True, 0), (False, 1)]
    assert_same(learn, stock)


def test_many_batches_leave_no_more_files_than_a_few(always_paging):
    def count(callback):
        paths = [each.path for each in psutil.Process().memory_maps(grouped=False)]
        counts.append(sum(path.startswith(tempfile.gettempdir()) and not os.path.exists(path) for path in paths))

    always_paging(room=2**17)
    counts, watch = [], Callback(before_backward=count, after_train=count)
    make_learner(convnet, items=(16 * 40, 2), opt_func=SGD, cbs=[OOMBackoff, FailOnce("backward", [0]), watch]).fit(1)
    assert max(counts[3:20]) >= max(counts[20:-1]) > counts[-1] == 0
