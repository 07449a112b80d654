"""The folder in which captures are kept between processes. It holds bytes under a key, and never raises.

An entry is code that will run, so only what no other user could have written is read.
"""

import contextlib
import functools
import hashlib
import os
import platform
import secrets
import stat
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

LARGEST_SIZE = 256 << 20  # bytes. A capture of a model with 30 layers takes about 2 MB
SUFFIX = ".capture"
_CHECKSUM_BYTES = 32
_refused: set[Path] = set()


def _path() -> Path | None:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_ext")
    chosen = os.environ.get("TORCH_EXT_CACHE_DIR", str(usual))
    return Path(os.path.expanduser(chosen)) if chosen else None


def is_on() -> bool:
    return _path() is not None


@functools.cache
def releases() -> str:
    """Two checkouts of torch_ext may give one version, so its source counts."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        source.update(path.read_bytes())
    return f"{sys.version} {platform.machine()} {torch.__version__} {torch.version.git_version} {source.hexdigest()}"


def _prefix(key: str) -> str:
    return hashlib.sha256(f"{releases()} {key}".encode(errors="backslashreplace")).hexdigest()[:32]


def _is_private(descriptor: int) -> bool:
    """Root may have filled the folder, as where an image is built."""
    status = os.fstat(descriptor)
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _folder(create: bool) -> Iterator[int | None]:
    """A descriptor, so that the folder which was checked is the one that is used."""
    folder, path = None, _path()
    with contextlib.suppress(OSError):
        if path and create:
            path.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY) if path else None
    if path is None or folder is None:
        yield None
        return
    try:
        if not (is_private := _is_private(folder)) and path not in _refused:
            _refused.add(path)
            warnings.warn(
                f"torch_ext: the cache in {path} is not used, since other users can write to it. "
                "Set TORCH_EXT_CACHE_DIR to a folder of your own, or run chmod go-w on this one.",
                stacklevel=2,
            )
        yield folder if is_private else None
    finally:
        os.close(folder)


def _files(folder: int, prefix: str = "") -> list[tuple[str, int]]:
    """With their sizes, the most recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):  # another process may have removed it
                if name.startswith(prefix) and name.endswith(SUFFIX):
                    status = os.stat(name, dir_fd=folder)
                    found.append((status.st_mtime_ns, name, status.st_size))
    return [(name, size) for _, name, size in sorted(found, reverse=True)]


def names(key: str) -> list[str]:
    with _folder(create=False) as folder:
        return [] if folder is None else [name for name, _ in _files(folder, _prefix(key))]


def read(name: str) -> bytes | None:
    """A damaged entry is removed."""
    with _folder(create=False) as folder, contextlib.suppress(OSError):
        if folder is not None:
            with open(name, "rb", opener=functools.partial(os.open, dir_fd=folder)) as file:
                if not _is_private(file.fileno()):
                    return None
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == hashlib.sha256(data).digest():
                return data
            os.unlink(name, dir_fd=folder)
    return None


def note_use(name: str) -> None:
    with _folder(create=False) as folder, contextlib.suppress(OSError):
        if folder is not None:
            os.utime(name, dir_fd=folder)


def write(key: str, identity: str, data: bytes) -> str:
    """Returns the entry's name. It replaces one of the same key and identity."""
    name, draft = f"{_prefix(key)}-{identity}{SUFFIX}", f"draft-{secrets.token_hex(8)}{SUFFIX}"
    with _folder(create=True) as folder, contextlib.suppress(OSError):
        if folder is not None:
            try:
                with open(draft, "xb", opener=functools.partial(os.open, mode=0o644, dir_fd=folder)) as file:
                    file.write(hashlib.sha256(data).digest() + data)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(draft, dir_fd=folder)
            _trim(folder)
    return name


def _trim(folder: int) -> None:
    total = 0
    for name, size in _files(folder):
        if (total := total + size) > LARGEST_SIZE:
            os.unlink(name, dir_fd=folder)
