"""A store's files, on disk or in an object store. A file appears whole or not at all."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from lensx.errors import DamagedStore
from lensx.paths import PARTIAL, filesystem, replacing

Stamp = list[Any]  # a file's size and SHA-256
LOCKS = "lensx/locks"


class Folder:
    def __init__(self, url: str | os.PathLike) -> None:
        self.name = os.fspath(url)
        self.fs, self.root = filesystem(self.name)
        self.local = isinstance(self.fs, LocalFileSystem)

    def __str__(self) -> str:
        return self.name

    @property
    def url(self) -> str:
        """Valid from any working directory."""
        return self.root if self.local else self.name

    def path(self, file: str) -> str:
        return f"{self.root}/{file}"

    def has(self, file: str) -> bool:
        self.fs.invalidate_cache()  # other workers write here too
        return self.fs.exists(self.path(file))

    def sizes(self, under: str = "") -> dict[str, int]:
        """Every file's size, by its path within the store. Files still being written are left out."""
        self.fs.invalidate_cache()
        while True:
            with contextlib.suppress(FileNotFoundError):  # another worker renamed one in mid-listing
                found = self.fs.find(self.path(under).rstrip("/"), detail=True)
                break
        files = {path[len(self.root) + 1 :]: info["size"] for path, info in found.items()}
        return {
            file: size for file, size in files.items() if PARTIAL not in file and not file.startswith(LOCKS)
        }

    def damage(self, file: str, problem: str) -> DamagedStore:
        return DamagedStore(f"{self} is damaged: {file} {problem}. Run: lensx verify --repair {self}")

    def open(self, file: str) -> IO[bytes]:
        try:
            return self.fs.open(self.path(file), "rb")
        except FileNotFoundError:
            raise self.damage(file, "is missing") from None

    def read(self, file: str, expected: Stamp | None = None) -> bytes:
        with self.open(file) as stream:
            content = stream.read()
        if expected and stamp_of(content) != expected:
            raise self.damage(file, "is not what was written")
        return content

    def read_json(self, file: str) -> Any:
        try:
            return json.loads(self.read(file))
        except ValueError:
            raise self.damage(file, "is not valid JSON") from None

    def stamp(self, file: str) -> Stamp:
        with self.open(file) as stream:
            sha256 = hashlib.file_digest(stream, "sha256")  # type: ignore[arg-type]
            return [stream.tell(), sha256.hexdigest()]

    @contextlib.contextmanager
    def creating(self, file: str) -> Iterator[IO[bytes]]:
        if not self.local:
            stream = self.fs.open(self.path(file), "wb", autocommit=False)
            try:
                with stream:
                    yield stream
            except BaseException:
                stream.discard()
                raise
            stream.commit()
            return
        with replacing(self.path(file)) as partial, open(partial, "wb") as stream:
            yield stream
        if os.name == "posix":  # the new name must outlast a power cut too
            directory = os.open(Path(self.path(file)).parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def write(self, file: str, *pieces: bytes) -> Stamp:
        with self.creating(file) as stream:
            for piece in pieces:
                stream.write(piece)
        return stamp_of(*pieces)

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
