"""The file of records, which is all the state that a job has."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from warmlane_batch import records
from warmlane_common.errors import UserError
from warmlane_common.files import os_errors, stream_lines

_MAX_RECORD_BYTES = 2**30  # Above any real record. It bounds the memory that a wrong file takes.


class OutputFile:
    """Call `receipts` and read it to the end, then `repair`, then `append`."""

    def __init__(self, path: Path, scope: contextlib.ExitStack) -> None:
        self.path = path
        self._scope = scope
        self._real_path = path.resolve()
        self._copy_path = self._real_path.with_name(f".{self._real_path.name}.warmlane-draft")
        self._file = self._lock(self._real_path)
        self._whole_bytes = self._size()  # The size without a half-written last record.
        self._check(self._whole_bytes)

    def receipts(self) -> Iterator[records.Receipt]:
        with os_errors(f"read {self.path}"), self._reader() as reader:
            advice = "Name another file for the output."
            for number, offset, content in stream_lines(reader, _MAX_RECORD_BYTES):
                try:
                    receipt = records.decode(content or b"", offset)
                except UserError as error:
                    raise UserError(f"cannot continue {self.path}: {error}") from None
                if receipt:
                    advice = "Delete that line."
                    yield receipt
                elif content and self._is_mid_line(reader.tell()) and records.is_torn(content):
                    self._whole_bytes = offset
                else:
                    raise UserError(
                        f"{self.path} exists, and its line {number} is not a record of "
                        f"`warmlane batch`. {advice}"
                    )

    def repair(self, stale_offsets: Iterable[int]) -> None:
        """Removes a half-written last record, and the records at `stale_offsets` (ascending)."""
        with os_errors(f"write {self.path}"):
            self._copy_path.unlink(missing_ok=True)
            if self._size() != self._whole_bytes:
                self._file.truncate(self._whole_bytes)
            offsets = iter(stale_offsets)
            if (first := next(offsets, None)) is not None:
                self._rewrite(first, offsets)
            if self._is_mid_line(self._whole_bytes):
                self.append(b"\n")

    def append(self, data: bytes) -> None:
        with os_errors(f"write {self.path}"):
            self._check(self._whole_bytes)
            try:
                unwritten = memoryview(data)
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                self._file.truncate(self._whole_bytes)
                raise
            self._whole_bytes += len(data)

    def sync(self) -> None:
        with os_errors(f"write {self.path}"):
            os.fsync(self._file.fileno())

    def _rewrite(self, stale: int | None, later: Iterator[int]) -> None:
        copy = self._lock(self._copy_path)  # Before the rename, so no other job can take it.
        try:
            shutil.copymode(self._real_path, self._copy_path)
            with self._reader() as reader, open(copy.fileno(), "ab", closefd=False) as writer:
                offset = 0
                for data in reader:
                    if offset == stale:
                        stale = next(later, None)
                    else:
                        writer.write(data)
                    offset += len(data)
            os.fsync(copy.fileno())
            self._copy_path.replace(self._real_path)
        finally:
            self._copy_path.unlink(missing_ok=True)
        self._file.close()
        self._file = copy
        self._whole_bytes = self._size()

    def _lock(self, path: Path) -> BinaryIO:
        file = self._scope.enter_context(path.open("a+b", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is writing {self.path}.") from None
        return file

    def _check(self, expected_bytes: int) -> None:
        """Fails if the file was changed, or replaced as an editor does when it saves."""
        held = os.fstat(self._file.fileno())
        named = self._real_path.exists() and os.path.samestat(held, self._real_path.stat())
        if not named or held.st_size != expected_bytes:
            raise UserError(f"something else changed or moved {self.path} while the job ran.")

    def _is_mid_line(self, offset: int) -> bool:
        return offset > 0 and os.pread(self._file.fileno(), 1, offset - 1) != b"\n"

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _reader(self) -> BinaryIO:
        self._file.seek(0)
        return open(self._file.fileno(), "rb", closefd=False)


@contextlib.contextmanager
def open_output(path: Path, input_path: Path) -> Iterator[OutputFile]:
    with contextlib.ExitStack() as scope:
        with os_errors(f"write {path}"):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise UserError(f"{path} is not a regular file. A job resumes from its output.")
            if path.exists() and path.samefile(input_path):
                raise UserError(f"{path} is the input. Name another file for the output.")
            if not path.parent.is_dir():
                raise UserError(f"cannot write {path}: there is no folder {path.parent}.")
            output = OutputFile(path, scope)
        yield output
