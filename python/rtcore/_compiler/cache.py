"""The disk cache of compiled programs.

An entry is one file, named by a hash of the request and written by renaming, so processes need no
lock. It lists the files that the compile depended on, and counts as a hit only while they are
unchanged. Nothing that goes wrong here fails a compile.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rtcore import _shortage
from rtcore._compiler import container, toolkit
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request
from rtcore._compiler.text import MAX_SOURCE_BYTES, read_bytes
from rtcore._errors import Error
from rtcore._native._base import reraise_interrupt, suppress

DEFAULT_LIMIT = 512 << 20
MAX_ENTRIES = 8192  # each store lists them all

# Entries in every format share the folder, so that old ones are evicted too.
_SUBFOLDER = "programs-v1"
_ENTRY = re.compile(r"[0-9a-f]{64}\.rtc")
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER_SECONDS = 3600
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])I?)?B?")

_warned: set[str] = set()


@dataclass
class Dependencies:
    """The state of the file system that a compile relied on."""

    digests: dict[str, str] = field(default_factory=dict)  # the user's files, by content
    stamps: dict[str, str] = field(default_factory=dict)  # installed files, by size, time and inode
    absent_files: set[str] = field(default_factory=set)
    absent_folders: set[str] = field(default_factory=set)

    def add_absent(self, path: str) -> None:
        """One missing folder stands for all the files sought below it."""
        highest = None
        parent = os.path.dirname(path)
        while parent != os.path.dirname(parent) and not os.path.isdir(parent):
            highest, parent = parent, os.path.dirname(parent)
        if highest:
            self.absent_folders.add(highest)
        else:
            self.absent_files.add(path)

    def up_to_date(self) -> bool:
        return (
            not any(map(os.path.isfile, self.absent_files))
            and not any(map(os.path.isdir, self.absent_folders))
            and all(toolkit.stamp(path) == stamp for path, stamp in self.stamps.items())
            and all(digest_of(path) == digest for path, digest in self.digests.items())
        )

    def describe(self) -> dict[str, Any]:
        return {
            "digests": self.digests,
            "stamps": self.stamps,
            "absent_files": sorted(self.absent_files),
            "absent_folders": sorted(self.absent_folders),
        }


def digest_of(path: str) -> str:
    try:
        return hashlib.sha256(read_bytes(path, MAX_SOURCE_BYTES)).hexdigest() if os.path.isfile(path) else ""
    except OSError as error:
        reraise_interrupt(error)
        return ""


def key_for(request: Request, tools: str) -> str:
    """`tools` is the fingerprint of nvcc and of the CPU's compiler, where they matter."""
    parts = [vars(request), tools, toolkit.identity(), _compiler_fingerprint(), os.uname().machine]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@functools.cache
def _compiler_fingerprint() -> list[tuple[str, str]]:
    """Another rtcore may compile the same request differently."""
    with os.scandir(os.path.dirname(__file__)) as files:
        return sorted((file.name, toolkit.stamp(file.path)) for file in files if file.is_file())


def folder() -> str:
    base = os.environ.get("RTCORE_CACHE_DIR")
    if not base:
        xdg = os.environ.get("XDG_CACHE_HOME", "")
        # The XDG specification says to ignore a relative path.
        base = os.path.join(xdg if os.path.isabs(xdg) else "~/.cache", "rtcore")
    return os.path.join(os.path.expanduser(base), _SUBFOLDER)


def limit() -> int:
    setting = os.environ.get("RTCORE_CACHE_SIZE", "").strip()
    if not setting:
        return DEFAULT_LIMIT
    match = _SIZE.fullmatch(setting.upper())
    if not match:
        _warn_once(f"RTCORE_CACHE_SIZE={setting!r} is not a size such as 200M, so the default is used")
        return DEFAULT_LIMIT
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def fetch(key: str, *, by_nvrtc: bool = True) -> Program | None:
    if limit() == 0:
        return None
    try:
        with _private_folder(folder()) as parent:
            # O_NONBLOCK, or a pipe in the entry's place would block the open.
            descriptor = os.open(f"{key}.rtc", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            return _read_entry(descriptor, key, by_nvrtc)
        finally:
            os.close(descriptor)
    except (OSError, Error, KeyError, TypeError, ValueError, AttributeError) as error:
        reraise_interrupt(error)
        return None


def _read_entry(descriptor: int, key: str, by_nvrtc: bool) -> Program | None:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or not _is_private(status) or status.st_size > container.MAX_BYTES:
        return None
    description, binary = container.unpack(os.read(descriptor, status.st_size), "The cache entry")
    dependencies = Dependencies(**description["dependencies"])
    if description["key"] != key or not dependencies.up_to_date():
        return None
    library = toolkit.loaded_library()
    if by_nvrtc and library and library[1] not in dependencies.stamps.values():
        return None  # another package has loaded a different NVRTC
    program = Program._from_description(description, binary, "The cache entry")
    with suppress(OSError):  # a read-only cache still serves hits
        os.utime(descriptor)
    return program


def store(key: str, program: Program, dependencies: Dependencies) -> None:
    description = {**program._describe(), "key": key, "dependencies": dependencies.describe()}
    data = container.pack(description, program.binary)
    most = limit()
    if len(data) > most:
        return
    path = folder()
    try:
        if path.startswith("~"):
            raise OSError("this user has no home folder")
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.makedirs(path, 0o700, exist_ok=True)
        with _private_folder(path) as parent:
            container.write_atomically(f"{key}.rtc", data, 0o600, folder=parent)
            _evict(parent, most)
    except OSError as error:
        reraise_interrupt(error)
        advice = _shortage.of_descriptors(str(error)) or (
            "Set RTCORE_CACHE_DIR to another folder, or RTCORE_CACHE_SIZE=0 to do without."
        )
        _warn_once(f"Compiled kernels cannot be cached in {path}: {error.strerror or error}. {advice}")


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code that will be run, so nobody else may have been able to write them."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _private_folder(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(descriptor)):
            raise PermissionError("the folder is another user's, or others can write to it")
        yield descriptor
    finally:
        os.close(descriptor)


def _evict(parent: int, most: int) -> None:
    """Removes the entries used longest ago, and what killed processes left half written."""
    entries = []
    for name in os.listdir(parent):
        with suppress(OSError):  # another process is tidying too
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if _ENTRY.fullmatch(name):
                entries.append((status.st_mtime_ns, status.st_size, name))
            elif _TEMPORARY.fullmatch(name) and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                os.unlink(name, dir_fd=parent)
    excess = sum(size for _, size, _ in entries) - most
    for removed, (_, size, name) in enumerate(sorted(entries)):
        if excess <= 0 and len(entries) - removed <= MAX_ENTRIES:
            break
        with suppress(OSError):
            os.unlink(name, dir_fd=parent)
        excess -= size


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=4)
