"""A run's input and output files, and the ledger that matches them up. A later run resumes from the output alone."""

import codecs
import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from headway.batch.lines import Defaults, InputLine, LineParser, Result, SavedResult, begins_like_a_result, recognise
from headway.batch.reader import numbered_lines
from headway.errors import BatchError

logger = logging.getLogger(__name__)


class InputFile:
    """The requests. Bodies wait in a temporary file, so they take no memory and can go in any order, even if piped."""

    def __init__(self, bodies: IO[bytes]) -> None:
        self.lines: list[InputLine] = []
        self._bodies = bodies
        self._offsets: dict[int, int] = {}

    def add(self, line: InputLine, body: bytes) -> None:
        self.lines.append(line)
        self._offsets[line.number] = self._bodies.tell()
        self._bodies.write(body + b"\n")

    def body_of(self, line: InputLine) -> bytes:
        self._bodies.seek(self._offsets[line.number])
        return self._bodies.readline()


@contextmanager
def read_input(path: Path, defaults: Defaults) -> Iterator[InputFile]:
    with file_access(f"keep the requests in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as bodies:
        parser, input_file = LineParser(defaults), InputFile(bodies)
        for number, text in _numbered_lines(path):
            parsed = parser.parse(number, text)
            input_file.add(parsed.line, parsed.body)
        yield input_file


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with file_access(f"read {path}"), path.open("rb") as file:
        yield from numbered_lines(file, str(path))


class OutputFile:
    """The results. The file is only appended to or replaced whole, so a kill costs at most a torn last line."""

    def __init__(self, path: Path, open_files: ExitStack) -> None:
        self.path = path
        self.replaced_path = path.with_name(f"{path.name}.replaced")
        self._open_files = open_files
        self._file = self._open_locked(path)
        self._needs_repair = False
        self.saved = list(self._scan())

    def append(self, result: Result) -> SavedResult:
        with file_access(f"write {self.path}"):
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(result.encode())
            self._file.flush()
        self.saved.append(saved := SavedResult(result.line.id, result.line.custom_id, not result.problem, offset))
        return saved

    def set_aside(self, results: Iterable[SavedResult]) -> None:
        with file_access(f"write {self.replaced_path}"), self.replaced_path.open("ab") as file:
            file.writelines(map(self._text_of, results))
            _flush_to_disk(file)

    def keep_only(self, results: list[SavedResult]) -> None:
        """Leaves these, in this order."""
        if results == self.saved and not self._needs_repair:
            return
        target = self.path.resolve()  # a link stays a link
        draft_path = target.with_name(f".{target.name}.headway-draft")
        with file_access(f"rewrite {self.path}"):
            try:
                draft, offsets = self._open_locked(draft_path), []
                draft.truncate(0)
                shutil.copymode(target, draft_path)
                for saved in results:
                    offsets.append(draft.tell())
                    draft.write(self._text_of(saved))
                _flush_to_disk(draft)
                draft_path.replace(target)
            finally:
                draft_path.unlink(missing_ok=True)
        self._file.close()
        self._file, self.saved, self._needs_repair = draft, list(results), False
        for saved, offset in zip(results, offsets, strict=True):
            saved.offset = offset

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._open_files.enter_context(path.open("a+b"))
        file.seek(0)
        # The other run may have replaced the file, and let go of the old one, since we opened it.
        if _is_locked_by_another(file) or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BatchError(f"Another run is writing {self.path}.")
        return file

    def _scan(self) -> Iterator[SavedResult]:
        end, has_results = 0, False
        for number, text in enumerate(self._file, start=1):
            offset, end = end, end + len(text)
            is_cut_off = not text.endswith(b"\n")
            self._needs_repair |= is_cut_off
            try:
                saved = recognise(text, offset)
            except (ValueError, RecursionError):
                if begins_like_a_result(text.removeprefix(codecs.BOM_UTF8)) or (is_cut_off and has_results):
                    self._needs_repair = True  # it is torn or blank
                    continue
                saved = None
            if not saved:
                raise BatchError(f"Line {number} of {self.path} is not a batch result. Name another file with -o.")
            has_results = True
            yield saved

    def _text_of(self, saved: SavedResult) -> bytes:
        self._file.seek(saved.offset)
        return self._file.readline().removeprefix(codecs.BOM_UTF8).strip() + b"\n"


@contextmanager
def open_output(path: Path) -> Iterator[OutputFile]:
    with file_access(f"write {path}"), ExitStack() as open_files:
        is_new = not path.exists()
        if not (is_new or path.is_file()):
            raise BatchError(f"{path} is not a regular file. The output must be one, so that a later run can resume.")
        output = OutputFile(path, open_files)
        try:
            yield output
        except BaseException:
            if is_new and not output.saved:  # an empty file could be taken for a finished one
                path.resolve().unlink(missing_ok=True)
            raise


def _is_locked_by_another(file: BinaryIO) -> bool:
    """Takes the lock if it can. Some network file systems have none, and are used without."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


class Ledger:
    """Says which lines are done. Only a success counts, since an error's cause may be gone by the next run."""

    def __init__(self, lines: list[InputLine], output: OutputFile) -> None:
        self._lines = lines
        self._output = output
        self._by_line_number: dict[int, SavedResult] = {}
        self._of_other_inputs: list[SavedResult] = []
        self._outdated: list[SavedResult] = []
        by_custom_id = {line.custom_id: line for line in lines if line.custom_id}
        for saved in output.saved:
            self._file_away(saved, by_custom_id.get(saved.custom_id or ""))

    def missing(self) -> list[InputLine]:
        return [line for line in self._lines if line.number not in self._by_line_number]

    def record(self, result: Result) -> None:
        self._by_line_number[result.line.number] = self._output.append(result)

    def tidy(self) -> None:
        """Leaves at most one result for each line, in the input's order."""
        if self._outdated:
            self._output.set_aside(self._outdated)
            count, path = len(self._outdated), self._output.replaced_path
            logger.warning("Results of lines that have changed since (%d) were moved to %s", count, path)
            self._outdated = []
        in_order = [saved for _, saved in sorted(self._by_line_number.items())]
        self._output.keep_only(self._of_other_inputs + in_order)

    def _file_away(self, saved: SavedResult, line: InputLine | None) -> None:
        if not line:
            # An error of ours is stale: its line has been corrected or removed, or is about to get it again.
            if saved.succeeded or not saved.line_id:
                self._of_other_inputs.append(saved)
        elif saved.answers(line) and line.number not in self._by_line_number:
            self._by_line_number[line.number] = saved
        elif saved.succeeded:
            self._outdated.append(saved)


@contextmanager
def file_access(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"Can't {action}: {error.strerror or error}.") from None
