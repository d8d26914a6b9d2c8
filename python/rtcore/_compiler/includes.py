"""Follows a request's #include lines.

NVRTC cannot read a header with a byte order mark or in UTF-16, and does not say which files it opened.
So the user's headers are read here and handed over in memory, with each #include rewritten to the
name of the file it found. What is compiled is then exactly what the cache was told about.

Conditions are not evaluated: a file that is included only under a false #if counts as well.
"""

import functools
import hashlib
import itertools
import os
import re
from dataclasses import dataclass

from rtcore._compiler import options, toolkit
from rtcore._compiler.cache import Dependencies
from rtcore._compiler.request import Request
from rtcore._compiler.shims import ALWAYS_SHIMMED, SHIMS
from rtcore._compiler.text import MAX_SOURCE_BYTES, decode, read_bytes
from rtcore._errors import CompileError
from rtcore._native._base import reraise_interrupt

MAX_HEADERS = 20_000
MAX_NESTING = 10_000

_GAP = r"(?:[ \t\f\v]|\\\n|/\*(?:[^*]|\*(?!/))*+\*/)*+"
_TARGET = r'(?P<target>"[^"\n]+"|<[^>\n]+>)'
# Comments and literals are matched too, so that what looks like a directive inside one is passed over.
_TOKEN = re.compile(
    rf"(?:^{_GAP}(?P<directive>\#|%:){_GAP}include|\b(?P<test>__has_include))(?P<next>_next)?\b"
    rf"(?(test){_GAP}\(){_GAP}{_TARGET}?"
    r"|//(?:\\\n|[^\n])*+"
    r"|/\*.*?(?:\*/|\Z)"
    r'|\b(?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\(.*?(?:\)(?P=delimiter)"|\Z)'
    r'|"(?:\\.|[^"\\\n])*+"?'
    r"|(?<![\w])(?:u8|[uUL])?'(?:\\.|[^'\\\n])*+'?",
    re.M | re.S,
)
_TOOLKIT_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)')
_BRACKET = re.compile(r"[(\[{}\])]")
_CLOCK_MACRO = re.compile(r"\b__(?:DATE|TIME|TIMESTAMP)__\b")


@dataclass(frozen=True)
class Includes:
    text: str  # the main source, rewritten
    headers: dict[str, str]  # the user's headers, from memory and from disk, rewritten
    options: tuple[str, ...]  # the request's, with --pre-include rewritten
    user_files: tuple[str, ...]  # those of `headers` that lie on disk
    dependencies: Dependencies | None  # None where they cannot all be known


def scan(request: Request) -> Includes:
    return _Scanner(request).run()


@functools.lru_cache(maxsize=4096)
def _toolkit_includes(path: str, stamp: str) -> tuple[tuple[str, bool], ...]:
    try:
        found = _TOOLKIT_INCLUDE.findall(read_bytes(path, MAX_SOURCE_BYTES))
    except OSError as error:
        reraise_interrupt(error)
        return ()
    return tuple(dict.fromkeys((os.fsdecode(name), quote == b'"') for quote, name in found))


class _Scanner:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._dependencies = Dependencies()
        self._cacheable = options.cacheable(request.options)
        self._names: dict[str, str] = {}  # by real path, so that #pragma once sees one file as one
        self._user_queue: list[tuple[str, str, str]] = []  # name, text, folder
        self._toolkit_queue: list[str] = []
        self._shims_seen: set[str] = set()
        self._is_file: dict[str, bool] = {}

    def run(self) -> Includes:
        request = self._request
        text = self._rewrite(request.text, request.directory, "")
        headers = {
            name: self._rewrite(content, request.directory, os.path.dirname(name))
            for name, content in request.headers.items()
        }
        words = tuple(map(self._rewrite_option, request.options))
        while self._user_queue or self._toolkit_queue:
            if self._user_queue:
                name, content, folder = self._user_queue.pop()
                headers[name] = self._rewrite(content, folder, None)
            else:
                self._follow_toolkit_file(self._toolkit_queue.pop())
        dependencies = self._dependencies if self._cacheable else None
        return Includes(text, headers, words, tuple(self._names.values()), dependencies)

    def _rewrite_option(self, option: str) -> str:
        if _CLOCK_MACRO.search(option):
            self._cacheable = False
        if not option.startswith(options.PRE_INCLUDE):
            return option
        name = option.removeprefix(options.PRE_INCLUDE)
        return options.PRE_INCLUDE + (self._resolve(name, self._request.directory, "") or name)

    def _rewrite(self, text: str, folder: str | None, memory_folder: str | None) -> str:
        """`folder` and `memory_folder` are where the text's quoted includes are sought first."""
        if _CLOCK_MACRO.search(text):
            self._cacheable = False
        self._check_nesting(text)
        if "include" not in text:
            return text

        def replace(match: re.Match[str]) -> str:
            token, target = match[0], match["target"]
            is_directive = match["directive"] or match["test"]
            if match["next"] or (is_directive and not target):
                # Only the preprocessor knows which file this is, and only nvcc's tells.
                self._cacheable &= self._request.frontend == "nvcc"
                return token
            if not target:
                return token
            name, quoted = target[1:-1], target.startswith('"')
            found = self._resolve(name, *((folder, memory_folder) if quoted else (None, None)))
            # Angle brackets keep NVRTC from looking in the current directory.
            return token.removesuffix(target) + (f'"{found}"' if found else f"<{name}>")

        return _TOKEN.sub(replace, text)

    def _check_nesting(self, text: str) -> None:
        if sum(map(text.count, "([{")) <= MAX_NESTING:
            return
        steps = (1 if bracket[0] in "([{" else -1 for bracket in _BRACKET.finditer(_TOKEN.sub("", text)))
        if any(depth > MAX_NESTING for depth in itertools.accumulate(steps)):
            raise CompileError(
                f"{self._request.filename} nests brackets deeper than the limit of {MAX_NESTING} levels"
            )

    def _resolve(self, name: str, folder: str | None, memory_folder: str | None) -> str | None:
        """Gives the name under which NVRTC gets a header of the user's, or None for any other."""
        for virtual in (os.path.join(memory_folder or "", name), name):
            if os.path.normpath(virtual) in self._request.headers:
                return os.path.normpath(virtual)
        folders = [*([folder] if folder else []), *self._request.include_dirs]
        if os.path.isabs(name):
            folders = ["/"]
        if name not in ALWAYS_SHIMMED and (path := self._search(name, folders)):
            return self._add_user_file(path)
        if name not in SHIMS:
            self._add_toolkit_file(self._search(name, toolkit.include_dirs()))
        elif name not in self._shims_seen:
            self._shims_seen.add(name)
            for _, inner in _TOOLKIT_INCLUDE.findall(SHIMS[name].encode()):
                self._resolve(inner.decode(), None, None)
        return None

    def _search(self, name: str, folders: list[str] | tuple[str, ...]) -> str | None:
        """Notes each place where the file is not, since a file put there later would be taken instead."""
        for folder in folders:
            path = os.path.join(folder, name)
            if path not in self._is_file:
                self._is_file[path] = os.path.isfile(path)
                if not self._is_file[path]:
                    self._dependencies.add_absent(path)
            if self._is_file[path]:
                return path
        return None

    def _add_user_file(self, path: str) -> str:
        real = os.path.realpath(path)
        if path in self._dependencies.digests:
            return self._names.get(real, path)
        try:
            data = read_bytes(path, MAX_SOURCE_BYTES)
            self._dependencies.digests[path] = hashlib.sha256(data).hexdigest()
            text = decode(data, path)
        except (OSError, CompileError) as error:
            reraise_interrupt(error)
            # It matters only if the #include is reached.
            self._cacheable = False
            text = f"#error {' '.join(str(error).split())}\n"
        if real not in self._names:
            if len(self._names) == MAX_HEADERS:
                raise CompileError(f"{self._request.filename} includes more than {MAX_HEADERS} headers")
            tidy = os.path.normpath(path)
            name = tidy if os.path.realpath(tidy) == real else real
            self._names[real] = name.replace('"', "'").replace("\n", " ")
            self._user_queue.append((self._names[real], text, os.path.dirname(path)))
        return self._names[real]

    def _add_toolkit_file(self, path: str | None) -> None:
        if path and (path := os.path.normpath(path)) not in self._dependencies.stamps:
            self._dependencies.stamps[path] = toolkit.stamp(path)
            self._toolkit_queue.append(path)

    def _follow_toolkit_file(self, path: str) -> None:
        """NVRTC reads these from disk itself, and looks in the user's folders first."""
        for name, quoted in _toolkit_includes(path, self._dependencies.stamps[path]):
            if name in SHIMS or name in self._request.headers:
                continue
            beside = [os.path.dirname(path)] if quoted else []
            found = self._search(name, [*beside, *self._request.include_dirs, *toolkit.include_dirs()])
            if found and not found.startswith(toolkit.include_dirs()):
                self._add_user_file(found)
            else:
                self._add_toolkit_file(found)


def blank_comments_and_literals(text: str) -> str:
    """Each line keeps its number."""
    return _TOKEN.sub(lambda match: " " + "\n" * match[0].count("\n"), text)
