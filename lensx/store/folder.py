"""A store's files, on disk or in an object store. A file appears whole or not at all."""

import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from fsspec.implementations.local import LocalFileSystem

from lensx.console import log
from lensx.errors import DamagedStore, LensxError, first_line
from lensx.paths import PARTIAL, filesystem, replacing

Stamp = list[Any]  # a file's size and SHA-256
LOCKS = "lensx/locks"
PATIENCE_SECONDS = 600
Result = TypeVar("Result")


def patiently(method: Callable[..., Result]) -> Callable[..., Result]:
    """Has a method of a `Folder` wait out an object store that was there and has gone away."""

    @functools.wraps(method)
    def attempt(folder: "Folder", *arguments: Any, **options: Any) -> Result:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.5
        while not folder.local:
            try:
                result = method(folder, *arguments, **options)
            except LensxError:
                raise
            except Exception as error:  # each file system has errors of its own
                refused = isinstance(error, PermissionError | FileNotFoundError)
                if refused or not folder.reached or time.monotonic() > deadline:
                    fix = "Check its address and your credentials. The same command resumes."
                    raise LensxError(f"Cannot use {folder}: {first_line(error)}. {fix}") from error
                log.warning(f"{folder} does not answer ({first_line(error)[:80]}). Trying again.")
                time.sleep(pause := min(2 * pause, 30))
            else:
                folder.reached = True
                return result
        return method(folder, *arguments, **options)

    return attempt


class Folder:
    def __init__(self, url: str | os.PathLike) -> None:
        self.name = os.fspath(url)
        self.fs, self.root = filesystem(self.name)
        self.local = isinstance(self.fs, LocalFileSystem)
        self.reached = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.url,)

    def __str__(self) -> str:
        return self.name

    @property
    def url(self) -> str:
        """Valid from any working directory."""
        return self.root if self.local else self.name

    def path(self, file: str) -> str:
        return f"{self.root}/{file}"

    @patiently
    def has(self, file: str) -> bool:
        self.fs.invalidate_cache()  # other workers write here too
        return self.fs.exists(self.path(file))

    @patiently
    def names(self) -> set[str]:
        """What lies at the top. A file in the folder's place counts as its one entry."""
        listed = self.fs.ls(self.root, detail=False) if self.has("") or self.fs.isfile(self.root) else []
        return {path.removeprefix(f"{self.root}/").rstrip("/") for path in listed} - {""}

    @patiently
    def sizes(self, under: str = "") -> dict[str, int]:
        """Every file's size, by its path within the store. Files still being written are left out."""
        self.fs.invalidate_cache()
        while True:
            with contextlib.suppress(FileNotFoundError):  # another worker renamed one in mid-listing
                found = self.fs.find(self.path(under).rstrip("/"), detail=True)
                break
        files = {path[len(self.root) + 1 :]: info["size"] for path, info in found.items()}
        return {file: size for file, size in files.items() if PARTIAL not in file and not file.startswith(LOCKS)}

    def damage(self, file: str, problem: str) -> DamagedStore:
        return DamagedStore(f"{self} is damaged: {file} {problem}. Run: lensx verify --repair {self}")

    def _open(self, file: str) -> IO[bytes]:
        try:
            return self.fs.open(self.path(file), "rb")
        except FileNotFoundError:
            raise self.damage(file, "is missing") from None

    @patiently
    def read(self, file: str, expected: Stamp | None = None) -> bytes:
        with self._open(file) as stream:
            content = stream.read()
        if expected and stamp_of(content) != expected:
            raise self.damage(file, "is not what was written")
        return content

    @patiently
    def read_with(self, file: str, read: Callable[[IO[bytes]], Result]) -> Result:
        """For a file too large to read whole."""
        with self._open(file) as stream:
            return read(stream)

    @patiently
    def read_range(self, file: str, start: int, end: int | None) -> bytes:
        """A negative `start` counts from the file's end."""
        try:
            return self.fs.cat_file(self.path(file), start=start, end=end)
        except FileNotFoundError:
            raise self.damage(file, "is missing") from None

    def read_json(self, file: str) -> Any:
        try:
            return json.loads(self.read(file))
        except ValueError:
            raise self.damage(file, "is not valid JSON") from None

    @patiently
    def stamp(self, file: str) -> Stamp:
        with self._open(file) as stream:
            sha256 = hashlib.file_digest(stream, "sha256")  # type: ignore[arg-type,call-overload]
            return [stream.tell(), sha256.hexdigest()]

    @patiently
    def write_with(self, file: str, write: Callable[[IO[bytes]], Any]) -> None:
        if not self.local:
            stream = self.fs.open(self.path(file), "wb", autocommit=False)
            try:
                with stream:
                    write(stream)
            except BaseException:
                stream.discard()
                raise
            stream.commit()
            return
        with replacing(self.path(file)) as partial, open(partial, "wb") as stream:
            write(stream)
        if os.name == "posix":  # the new name must outlast a power cut too
            directory = os.open(Path(self.path(file)).parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def write(self, file: str, *pieces: bytes) -> Stamp:
        self.write_with(file, lambda stream: [stream.write(piece) for piece in pieces])
        return stamp_of(*pieces)

    @patiently
    def remove(self, file: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path(file))

    def lock(self, name: str) -> contextlib.AbstractContextManager:
        """Keeps two processes from doing one piece of writing at once. Object stores have no locks."""
        if not self.local:
            return contextlib.nullcontext()
        import filelock

        return filelock.FileLock(self.path(f"{LOCKS}/{name}"))


def stamp_of(*pieces: bytes) -> Stamp:
    sha256 = hashlib.sha256()
    for piece in pieces:
        sha256.update(piece)
    return [sum(map(len, pieces)), sha256.hexdigest()]
