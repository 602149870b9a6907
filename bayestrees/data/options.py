"""Reader options. `--help` imports this module, so it must import no numeric library."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge

from bayestrees.data.checks import validate_fields
from bayestrees.errors import InputError

Notify = Callable[[str], None]
_DELIMITER = re.compile(r"tab|space|[\x01-\t\x0e-!#-~]")


@dataclass(frozen=True)
class ReadOptions:
    """Keyword options of `read_table`. Each is also a flag: `date_order` is `--date-order`.

    Parameters
    ----------
    delimiter : one ASCII character, "tab" or "space". None infers it.
    decimal, date_order : the decimal separator ("point" or "comma") and the order of day and
        month ("dmy" or "mdy"). None infers them.
    encoding, sheet : the encoding of a text file, and the name of a workbook's sheet.
    header_row : the 1-based number of the header row, or 0 for no header. None infers it.
    missing : additional missing-value tokens.
    categories, numbers : columns to read verbatim as labels, and columns to parse as numbers.
    rename_duplicates : whether to read a second column `x` as `x_2`, rather than raise.
    """

    delimiter: str | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    header_row: Annotated[int, Ge(0)] | None = None
    missing: Sequence[str] = ()
    categories: Sequence[str] = ()
    numbers: Sequence[str] = ()
    rename_duplicates: bool = False

    def __post_init__(self) -> None:
        validate_fields(self)
        if (delimiter := self.delimiter) is not None and not _DELIMITER.fullmatch(delimiter):
            raise InputError(
                f"`delimiter` must be one ASCII character, 'tab' or 'space'; got {delimiter!r}."
            )
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise InputError(f"`encoding` must be a text codec; got {self.encoding!r}.") from error
