"""events.csv, whose rows change while their objects are in view."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter

from serve.base.files import create_file_atomically
from serve.events.event import Event

EVENTS_FILE = "events.csv"
SUPPRESSED_FILE = "suppressed.csv"
COLUMNS = [field.name for field in fields(Event) if field.name != "reason"]
# Above this size, replacing the whole file twice a second would cause excessive flash wear.
MAX_BYTES_REPLACED = 64_000
FORMULA_PREFIXES = ("=", "+", "-", "@")


class EventTable:
    """Keeps events.csv up to date, at a cost that does not grow with the number of finished events.

    A small table is replaced whole. In a large one, the rows that change move to the end, and only the end is written.
    """

    def __init__(self, path: Path, columns: Sequence[str] = COLUMNS) -> None:
        self._path = path
        self._columns = columns
        self._header = encode_header(columns)
        self._rows: dict[int, bytes] = {}
        """By event number, in the file's order."""
        self._size = 0

    def update(self, changed: Mapping[int, Event]) -> None:
        """Add or replace the events with these numbers."""
        rows = {number: encode_row(getattr(event, name) for name in self._columns) for number, event in changed.items()}
        if self._size <= MAX_BYTES_REPLACED:
            self._rows |= rows
            self.write_sorted()
            return
        offset = self._size
        outdated = rows.keys() & self._rows.keys()
        unchanged = []
        while outdated:
            number, row = self._rows.popitem()
            offset -= len(row)
            if number in outdated:
                outdated.remove(number)
            else:
                unchanged.append((number, row))
        tail = dict(reversed(unchanged)) | rows
        self._rows |= tail
        self._write_end(offset, b"".join(tail.values()))

    def write_sorted(self) -> None:
        """Replace the file, with its rows sorted by event number."""
        rows = dict(sorted(self._rows.items()))
        with create_file_atomically(self._path) as temporary_path:
            size = temporary_path.write_bytes(self._header + b"".join(rows.values()))
        self._rows = rows
        self._size = size

    def _write_end(self, offset: int, tail: bytes) -> None:
        size = offset + len(tail)
        # The file grows first and shrinks last, padded with blank lines, so a full disk or a kill corrupts no row.
        with self._path.open("r+b") as file:
            file.seek(self._size)
            file.write(b"\n" * (size - self._size))
            file.seek(offset)
            file.write(tail.ljust(self._size - offset, b"\n"))
            file.truncate(size)
        self._size = size


def read_events(directory: Path, name: str = EVENTS_FILE) -> list[Event]:
    """Read the table `name` in a job's output directory. Returns no events if the job did not track."""
    if not (directory / name).exists():
        return []
    with (directory / name).open(encoding="utf-8-sig", newline="") as table:
        rows = [{key: _unescape_cell(cell) for key, cell in row.items() if cell} for row in csv.DictReader(table)]
    return TypeAdapter(list[Event]).validate_python(rows)


def encode_header(columns: Iterable[str]) -> bytes:
    """Return the header row, with the byte order mark that Excel needs to read UTF-8."""
    return "\ufeff".encode() + encode_row(columns)


def encode_row(cells: Iterable[object]) -> bytes:
    """Return one CSV row, with spreadsheet formulas escaped."""
    row = io.StringIO()
    csv.writer(row).writerow(map(_format_cell, cells))
    return row.getvalue().encode(errors="backslashreplace")


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 3)
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    # A spreadsheet would run a cell that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES) else value


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(FORMULA_PREFIXES) else cell
