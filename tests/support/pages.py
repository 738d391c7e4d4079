"""The text of report pages."""

import html
import re


def strip_tags(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def read_tiles(path):
    """Return the text of each headline figure, such as "12 training frames"."""
    return [strip_tags(tile) for tile in re.findall(r"<div><b>.*?</div>", path.read_text(encoding="utf-8"))]


def read_table(path, first_heading):
    """Return the rows of cell texts below the header row whose text starts with `first_heading`."""
    for table in re.findall(r"(?s)<table>(.*?)</table>", path.read_text(encoding="utf-8")):
        header, *rows = table.split("<tr>")[1:]
        if strip_tags(header).startswith(first_heading):
            return [[strip_tags(cell) for cell in re.split(r"<td[^>]*>", row)[1:]] for row in rows]
    raise AssertionError(f"{path} has no table headed {first_heading!r}")


def format_percentages(row, *keys):
    return ["–" if row[key] is None else f"{100 * row[key]:.1f}" for key in keys]
