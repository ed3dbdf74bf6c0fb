"""Builds the extension at first use, into a cache of the user's own."""

import contextlib
import hashlib
import importlib.util
import os
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import filelock
import torch

SOURCES = Path(__file__).with_name("csrc")
_TORCH = Path(torch.__file__).parent
_OPTIONS = ("-std=c++20", "-O2", "-DNDEBUG", "-fopenmp-simd", "-fPIC", "-fvisibility=hidden")


class BuildError(Exception):
    """The extension cannot be had. The message says why."""


def load() -> ModuleType:
    """The extension, which is built unless a cache has it for this torch and this Python."""
    name = f"extension-{_fingerprint()}.so"
    for folder in _cache_folders():
        if (folder / name).is_file():
            with contextlib.suppress(ImportError):  # A damaged file is built again.
                return _import(folder / name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The operating system releases this lock when its holder is killed.
            lock = filelock.FileLock(folder / f"{name}.lock")
            lock.acquire()
        except OSError:
            continue
        try:
            if os.access(folder, os.W_OK):
                return _build_unless_built(folder / name)
        except (OSError, ImportError) as error:
            raise BuildError(str(error)) from error
        finally:
            lock.release()
    raise BuildError("no cache folder is writable; name one in CHECKPOINTING_CACHE")


def _build_unless_built(path: Path) -> ModuleType:
    with contextlib.suppress(ImportError):  # Another process may have built it meanwhile.
        return _import(path)
    command = _command()
    print(
        f"checkpointing: building the native recorder in {path.parent}, once, in about a minute.",
        file=sys.stderr,
        flush=True,
    )
    for remains in path.parent.glob(f"{path.name}.build-*"):  # A killed build leaves its folder.
        shutil.rmtree(remains, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{path.name}.build-", dir=path.parent) as folder:
        # PyTorch's headers take most of the time, so all the sources are compiled as one.
        unit, built = Path(folder, "unit.cpp"), Path(folder, path.name)
        unit.write_text("".join(f"#include <{s.name}>\n" for s in sorted(SOURCES.glob("*.cpp"))))
        done = subprocess.run(
            [*command, unit, *_libraries(), "-o", built],
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "TMPDIR": folder},
        )
        if done.returncode:
            lines = done.stderr.splitlines()
            errors = [line for line in lines if "error" in line] or lines
            raise BuildError(f"{command[0]} failed: " + "\n".join(errors[:5]))
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(path)
    return _import(path)


def _command() -> list[str]:
    if os.name != "posix":
        raise BuildError("it is written for Linux and macOS")
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    compilers = [words for words in map(shlex.split, names) if shutil.which(words[0])]
    if not compilers:
        raise BuildError(f"no C++ compiler was found ({', '.join(names)})")
    python, api = Path(sysconfig.get_path("include")), "torch/csrc/api/include"
    return [
        *compilers[0],
        *_options(),
        f"-I{SOURCES}",
        *(f"-isystem{folder}" for folder in (_TORCH / "include", _TORCH / "include" / api, python)),
        # conda-forge puts PyTorch's headers beside Python's.
        *(f"-idirafter{folder}" for folder in (python.parent, python.parent / api)),
    ]


def _options() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return [*_OPTIONS, abi, *shlex.split(os.environ.get("CHECKPOINTING_CXXFLAGS", ""))]


def _libraries() -> list[str]:
    """No path to them is built in: they are loaded already, wherever torch is installed."""
    names = ["-ltorch_python", "-ltorch_cpu", "-lc10"]
    python = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return ["-shared", f"-L{_TORCH / 'lib'}", *names, *python]


def _fingerprint() -> str:
    built_for = (torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"))
    digest = hashlib.sha256(repr((built_for, sysconfig.get_platform(), _options())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _cache_folders() -> Iterator[Path]:
    if chosen := os.environ.get("CHECKPOINTING_CACHE"):
        yield Path(chosen).expanduser().absolute()
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if home.is_absolute():
        yield home / "checkpointing"
    # Code is loaded from the shared temporary folder only if nobody else could have put it there.
    with contextlib.suppress(OSError, AttributeError):
        private = Path(tempfile.gettempdir(), f"checkpointing-cache-{os.getuid()}")
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        if status.st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.getuid():
            yield private


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{__package__}.extension", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
