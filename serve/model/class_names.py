"""Normalisation, matching and selection of class names."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches

from serve.base.errors import LowsightError

# Control characters, zero-width spaces and bidirectional marks, which pasted names often contain.
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
# Separators inside a name, except between digits: "1-2" is not "12".
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[ _'-]+(?=[^\W_])|(?<=\d)[ _'-]+(?=[^\W\d_])")

# Synonyms of COCO's class names. Plurals need no entry.
_COCO_SYNONYMS = {
    "person": ("people", "pedestrian", "human"),
    "bicycle": ("bike", "cycle"),
    "car": ("automobile", "auto"),
    "motorcycle": ("motorbike", "motor", "moto"),
    "airplane": ("aeroplane", "plane", "aircraft"),
    "truck": ("lorry",),
    "boat": ("ship",),
    "couch": ("sofa",),
    "diningtable": ("table",),
    "tv": ("tvmonitor", "television"),
    "cellphone": ("mobilephone", "phone"),
}
_COCO_KEYS = {spelling: key for key, spellings in _COCO_SYNONYMS.items() for spelling in spellings}


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, without invisible characters and with whitespace collapsed."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))


def get_class_name_key(name: str) -> str:
    """Return a comparison key that ignores case, and separators between words.

    A single letter keeps its case, because character datasets distinguish "B" from "b".
    """
    name = normalize_class_name(name)
    return name if len(name) == 1 else _WORD_SEPARATOR.sub("", name.casefold())


def match_classes(names: Sequence[str], known_names: Sequence[str]) -> list[int | None]:
    """Return the index in `known_names` of each name, or None. Matches ignore case, plurals and COCO synonyms."""
    index_by_name = {normalize_class_name(name): index for index, name in enumerate(known_names)}
    index_by_key = {get_class_name_key(name): index for index, name in enumerate(known_names)}
    index_by_key = {_COCO_KEYS[key]: index for key, index in index_by_key.items() if key in _COCO_KEYS} | index_by_key

    def find_index(name: str) -> int | None:
        key = get_class_name_key(name)
        forms = (key, key.removesuffix("s"), key.removesuffix("es"))
        candidates = [candidate for form in forms for candidate in (form, _COCO_KEYS.get(form))]
        return next((index_by_key[candidate] for candidate in candidates if candidate in index_by_key), None)

    return [index_by_name.get(normalize_class_name(name), find_index(name)) for name in names]


def split_class_names(entries: Sequence[str]) -> list[str]:
    """Return the distinct class names in `entries`, each of which may be a comma-separated list."""
    names = filter(None, (normalize_class_name(part) for entry in entries for part in entry.split(",")))
    first_spellings: dict[str, str] = {}
    for name in names:
        first_spellings.setdefault(get_class_name_key(name), name)
    return list(first_spellings.values())


def select_classes(requested: Sequence[str], names: Sequence[str]) -> list[bool]:
    """Return a mask over `names` of the classes in `requested`, whose entries may be comma-separated lists."""
    selected = set()
    for entry in [requested] if isinstance(requested, str) else requested:
        text = str(entry)
        parts = [part for part in text.split(",") if part.strip()]
        if _find_class(text, names) or not parts:  # A class name may itself contain a comma.
            parts = [text]
        for part in parts:
            if not (name := _find_class(part, names)):
                raise LowsightError(_describe_unknown_class(part.strip(), names))
            selected.add(name)
    return [name in selected for name in names]


def format_spelling_hint(name: str, known_names: Sequence[str], min_similarity: float = 0.6) -> str:
    """Return " Did you mean …?" for the closest of `known_names`, or "" if none reaches `min_similarity`."""
    matches = get_close_matches(name.casefold(), known_names, 1, min_similarity)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _find_class(text: str, names: Sequence[str]) -> str | None:
    indices = match_classes([text, text.swapcase()], names)  # A single letter is tried in its own case first.
    return next((names[index] for index in indices if index is not None), None)


def _describe_unknown_class(text: str, names: Sequence[str]) -> str:
    words = [_find_class(word, names) for word in text.split()]
    if words and all(words):
        hint = f" Did you mean {','.join(map(str, words))!r}?"
    elif text.isascii() and text.isdigit() and int(text) < len(names):
        hint = f" Give its name: class {text} is {names[int(text)]!r}."
    else:
        hint = format_spelling_hint(text, names)
    return f"The model has no class {text!r}.{hint} Choose from: {', '.join(names)}."
