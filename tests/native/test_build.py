"""The extension builds itself once, whatever goes wrong. A mock compiler copies a real build."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from checkpointing import _native, rematerialize
from checkpointing._native import build, twin

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler"),
]


class Machine:
    """An empty home, and a compiler that logs its runs and whose script a test may change."""

    def __init__(self, folder):
        self.home, self.log, self.compiler = folder / "home", folder / "log", folder / "cxx"
        self.cache = self.home / "checkpointing"
        self._library = build.load().__file__
        self.log.touch()
        self.compile_with("")

    def compile_with(self, script):
        copy = f'for last; do :; done; cp {self._library} "$last"'
        self.compiler.write_text(f"#!/bin/sh\necho run >> {self.log}\n{script}\n{copy}\n")
        self.compiler.chmod(0o755)

    @property
    def runs(self):
        return len(self.log.read_text().split())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(made.home))
    monkeypatch.setenv("CXX", str(made.compiler))
    for name in ("CHECKPOINTING_CACHE", "CHECKPOINTING_RECORDER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(build.tempfile, "tempdir", str(tmp_path))
    return made


@pytest.fixture
def unloaded(monkeypatch):
    """A process can load the extension only once, so here loading only checks the file."""

    def check(path):
        if not path.is_file() or not path.read_bytes().startswith(b"\x7fELF"):
            raise ImportError("not a library")
        return path

    monkeypatch.setattr(build, "_import", check)


def test_it_is_built_once_and_says_so_in_one_line(machine, unloaded, capsys):
    assert build.load() == build.load() and machine.runs == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_two_builders_at_once_run_one_compiler(machine, unloaded):
    machine.compile_with("sleep 0.3")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda _: build.load(), range(2)))) == 1
    assert machine.runs == 1


def test_an_upgrade_of_torch_builds_again(machine, unloaded, monkeypatch):
    before = build.load()
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert build.load() != before and machine.runs == 2


def test_a_damaged_file_is_built_again(machine, unloaded):
    build.load().write_bytes(b"")
    assert build.load().stat().st_size and machine.runs == 2


def test_a_home_that_cannot_be_written_to_falls_back_on_a_private_folder(machine, unloaded):
    machine.home.touch()  # Permissions would not stop root.
    folder = build.load().parent
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(build.BuildError, match="CHECKPOINTING_CACHE"):
        build.load()


def test_a_build_in_a_named_cache_serves_a_machine_with_no_compiler(machine, unloaded, monkeypatch):
    monkeypatch.setenv("CHECKPOINTING_CACHE", str(machine.home / "image"))
    built = build.load()
    machine.compiler.unlink()
    assert build.load() == built and built.parent.name == "image"


@pytest.mark.parametrize("cause", ["no C\\+\\+ compiler", "error: Python.h"])
def test_without_a_build_the_twin_runs_and_warns_once(machine, cause):
    machine.compile_with("echo 'error: Python.h is missing' >&2; exit 1")
    if "compiler" in cause:
        machine.compiler.unlink()
    _native._load.cache_clear()
    try:
        with pytest.warns(UserWarning, match=f"{cause}.*Install a C") as caught:
            for _ in range(2):
                with rematerialize() as report:
                    pass
        assert len(caught) == 1 and report.recorder == twin.NAME
        assert not list(machine.cache.glob("*.build-*"))
    finally:
        machine.compiler.unlink(missing_ok=True)
        _native._load.cache_clear()


def test_two_ranks_start_after_a_build_was_killed(machine):
    command = [sys.executable, "-m", "checkpointing", "build"]
    machine.compile_with("sleep 100")
    killed = subprocess.Popen(command, start_new_session=True)
    while not machine.runs:
        assert killed.poll() is None
        time.sleep(0.05)
    os.killpg(killed.pid, 9)
    killed.wait()
    machine.compile_with("sleep 2")
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (path,) = {rank.communicate(timeout=100)[0].strip() for rank in ranks}
    assert Path(path).parent == machine.cache and machine.runs == 2
    assert not list(machine.cache.glob("*.build-*"))


def test_the_extension_under_address_sanitizer():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {**os.environ, "CHECKPOINTING_CXXFLAGS": "-O1 -fsanitize=address"}
    environment.pop("CHECKPOINTING_RECORDER", None)
    # Python itself frees little at exit, and its allocator would hide the record's objects.
    environment |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    environment |= {"PYTHONMALLOC": "malloc", "OMP_NUM_THREADS": "1"}
    tests = [
        "tests/tape",
        "tests/contract/test_rematerialize.py",
        "tests/restore/test_writes.py",
        "tests/native/test_products.py",
        "-m",
        "not slow",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--capture=sys", *tests, "-k", "not compiled"],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
