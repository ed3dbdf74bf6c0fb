import contextlib
import os
import pathlib
import re
import stat
import subprocess
import sys
import tempfile
import threading
import weakref

import pytest

from checkpointing._errors import CheckpointError
from checkpointing._storage import files, open_tier

from .cases import assert_copies, state

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def stored(folder):
    return sorted(folder.glob("*/*"))


@pytest.fixture
def tier(tmp_path):
    with contextlib.closing(open_tier(tmp_path)) as tier:
        yield tier


@pytest.fixture
def writes_allowed(monkeypatch):
    """An event that holds back every write until it is set."""
    allowed, write = threading.Event(), files.write
    monkeypatch.setattr(files, "write", lambda *args: allowed.wait(30) and write(*args))
    return allowed


@contextlib.contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix
def test_files_are_private_to_the_user_and_the_loop(tmp_path):
    stack = [open_tier(tmp_path).put(state(step)) for step in range(2)]
    paths = stored(tmp_path)
    assert len({path.parent for path in paths}) == len(stack)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in paths} == {0o700}


def test_disk_means_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    held = open_tier("disk").put(state(1))
    assert len(stored(tmp_path)) == 1
    assert_copies(held.get(), state(1))


def test_a_new_relative_folder_is_made_and_found_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tier = open_tier(pathlib.Path("a/b"))
    monkeypatch.chdir(tmp_path.parent)
    held = tier.put(state(1))
    assert len(stored(tmp_path / "a/b")) == 1
    assert_copies(held.get(), state(1))


def test_a_file_goes_with_its_state_and_the_folder_with_the_tier(tmp_path):
    tier = open_tier(tmp_path)
    first, second = tier.put(state(1)), tier.put(state(2))
    first.prefetch()
    del tier, first
    assert len(stored(tmp_path)) == 1
    assert_copies(second.get(), state(2))
    del second
    assert not list(tmp_path.iterdir())


def test_close_removes_everything_and_ends_the_thread(tier, tmp_path):
    threads = set(threading.enumerate())
    held = tier.put(state(1))
    held.prefetch()
    tier.close()
    assert not list(tmp_path.iterdir())
    assert set(threading.enumerate()) <= threads
    with pytest.raises(CheckpointError, match="cannot read back"):
        held.get()


@posix
@pytest.mark.slow
def test_files_outlive_a_forked_child_but_not_the_process(tmp_path):
    script = """if True:
        import os, pathlib, sys, torch
        from checkpointing._storage import open_tier
        tier = open_tier(pathlib.Path(sys.argv[1]))
        held = tier.put([torch.tensor(7)])
        tier.flush()
        if os.fork() == 0:
            del held, tier
            os._exit(0)
        os.wait()
        print(held.get()[0].item())
    """
    root = pathlib.Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=root, text=True)
    assert output == "7\n"
    assert not list(tmp_path.iterdir())


def test_put_returns_before_the_write_which_saves_the_values_of_that_moment(tier, writes_allowed):
    tensors = state(1)
    held = tier.put(tensors)
    tensors[0].zero_()
    held.prefetch()
    writes_allowed.set()
    assert_copies(held.get(), state(1))


@posix
def test_a_state_dropped_before_its_write_leaves_no_file(tier, tmp_path, writes_allowed):
    tier.put(state(1))
    writes_allowed.set()
    tier.flush()
    assert not stored(tmp_path)


def test_one_snapshot_waits_at_a_time(tier, monkeypatch):
    snapshots, alive = weakref.WeakSet(), []
    copy = files.Layout.copy

    def spy(*args):
        tensor = copy(*args)
        snapshots.add(tensor.untyped_storage())
        alive.append(len(snapshots))
        return tensor

    monkeypatch.setattr(files.Layout, "copy", spy)
    stack = [tier.put(state(step)) for step in range(20)]
    tier.flush()
    assert alive == [1] * len(stack)
    assert not snapshots


def test_a_prefetch_reads_once_in_the_background(tier, monkeypatch):
    readers, read = [], files.read
    monkeypatch.setattr(
        files, "read", lambda *args: readers.append(threading.current_thread()) or read(*args)
    )
    held = tier.put(state(1))
    held.prefetch()
    held.prefetch()
    assert_copies(held.get(), state(1))
    assert len(readers) == 1
    assert readers[0] is not threading.current_thread()


DAMAGE = {
    "missing": lambda path, other: path.unlink(),
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path, other: path.write_bytes(path.read_bytes() + b"x"),
    "changed": lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"x"),
    "swapped": lambda path, other: other.replace(path),
}


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_and_still_cleaned_up(tmp_path, damage, prefetch):
    tier = open_tier(tmp_path)
    stack = [tier.put(state(1))]
    (path,) = stored(tmp_path)
    stack.append(tier.put(state(2)))
    tier.flush()
    (other,) = set(stored(tmp_path)) - {path}
    DAMAGE[damage](path, other)
    if prefetch:
        stack[0].prefetch()
    with pytest.raises(CheckpointError, match=re.escape(str(path)) + ".*offload="):
        stack[0].get()
    del tier, stack
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("call", ["put", "get", "flush"])
def test_a_failed_write_surfaces_at_the_next_call(tier, tmp_path, call):
    calls = {"put": lambda: tier.put(state(2)), "get": lambda: held.get(), "flush": tier.flush}
    message = re.escape(str(tmp_path)) + ".*free space"
    with full_disk(), pytest.raises(CheckpointError, match=message):
        held = tier.put(state(1))
        calls[call]()
    tier.close()
    assert not list(tmp_path.iterdir())
    assert_copies(tier.put(state(3)).get(), state(3))


def test_a_path_that_is_not_a_folder_is_named(tmp_path):
    path = tmp_path / "file"
    path.touch()
    with pytest.raises(CheckpointError, match=re.escape(str(path)) + ".*writable folder"):
        open_tier(path).put(state(1))


def test_a_folder_removed_during_the_loop_is_named(tier, tmp_path):
    tier.put(state(1))
    (folder,) = tmp_path.iterdir()
    folder.rmdir()
    with pytest.raises(CheckpointError, match=re.escape(str(folder))):
        tier.put(state(2))
