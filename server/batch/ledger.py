"""Which lines of the input have their result."""

import logging

from headway.batch.lines import Line
from headway.batch.output_file import OutputFile
from headway.batch.results import Result, Saved

logger = logging.getLogger(__name__)


class Ledger:
    """Only a success counts as done. An error may have a cause that is gone by the next run, such as a flag."""

    def __init__(self, lines: list[Line], output: OutputFile) -> None:
        self._lines = lines
        self._output = output
        self._by_line_number: dict[int, Saved] = {}
        self._of_other_inputs: list[Saved] = []
        self._outdated: list[Saved] = []
        by_custom_id = {line.custom_id: line for line in lines if line.custom_id}
        for saved in output.saved:
            self._file_away(saved, by_custom_id.get(saved.custom_id or ""))

    def missing(self) -> list[Line]:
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

    def _file_away(self, saved: Saved, line: Line | None) -> None:
        if not line:
            # An error of ours is stale: its line has been corrected or removed, or is about to get it again.
            if saved.succeeded or not saved.line_id:
                self._of_other_inputs.append(saved)
        elif saved.answers(line) and line.number not in self._by_line_number:
            self._by_line_number[line.number] = saved
        elif saved.succeeded:
            self._outdated.append(saved)
