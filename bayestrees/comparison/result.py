"""The public result of `compare`."""

from functools import cached_property
from pathlib import Path

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.verdict import Answer, build_answers


class Comparison(BaseComparison):
    """The result of `compare`. It prints as a table and a verdict; `save` writes the report."""

    @cached_property
    def answers(self) -> list[Answer]:
        """Summaries of the ranking, convergence, interval calibration and review rate."""
        return build_answers(self)

    @property
    def verdict(self) -> str:
        """The four `answers`, `family_note` and the result of any baseline test, as text."""
        notes = [self.family_note, self.baseline.verdict if self.baseline else ""]
        return "\n".join([*map(str, self.answers), *filter(None, notes)])

    def save(self, folder: str | Path, note: str = "") -> Path:
        """Write the report, tables and plots without refitting, and return the report's path.

        Parameters
        ----------
        folder : the output directory: new, empty, or an earlier comparison's, which is replaced.
        note : text to show under the report's title.
        """
        from bayestrees.report.saving import save_comparison

        return save_comparison(self, Path(folder), note)

    def __repr__(self) -> str:
        return f"{self.table(brief=True).to_string()}\n\n{self.verdict}"
