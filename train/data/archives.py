"""Extracting zipped datasets into the cache directory."""

import hashlib
import lzma
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from serve.base.console import log
from serve.base.environment import get_cache_root
from serve.base.errors import LowsightError
from serve.base.files import create_file_atomically
from train.data.tree import LABEL_SUFFIXES, parse_split, to_absolute_path

MAX_ZIP_FILES = 1_000_000
MAX_EXTRACTED_BYTES = 200 * 2**30
# Zip bomb guard: images barely compress. The ratio applies only above RATIO_CHECK_MIN_BYTES of extracted data.
MAX_COMPRESSION_RATIO = 100
RATIO_CHECK_MIN_BYTES = 2**30
_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_EXTRACT_HINT = "Extract it and pass the directory."


def extract_zip(archive: Path) -> Path:
    """Extract the zip file `archive` into the cache, and return the dataset's root directory.

    The directory name is a hash of the member list, so the same zip always gives the same paths. Existing files are
    kept, which lets an interrupted or concurrent extraction complete.
    """
    with _open_zip(archive) as zip_file:
        members = _validate_members(zip_file, archive)
        listing = sorted((name.as_posix(), member.CRC, member.file_size) for name, member in members.items())
        directory = get_cache_directory(archive.stem, repr(listing).encode())
        missing = {directory / name: member for name, member in members.items() if not (directory / name).is_file()}
        if missing:
            _require_disk_space(archive, directory.parent, sum(member.file_size for member in missing.values()))
            log.info("Extracting %s into %s", archive.name, directory)
        for path, member in missing.items():
            with (
                create_file_atomically(path) as temporary,
                zip_file.open(member) as source,
                temporary.open("wb") as target,
            ):
                shutil.copyfileobj(source, target)
    # A single top-level directory is the name of the zipped directory, not part of the dataset's layout.
    top, *others = {name.parts[0] for name in members}
    return directory / top if not others and (directory / top).is_dir() and not parse_split(top) else directory


def contains_labels(archive: Path) -> bool:
    """Return True if the zip file `archive` has a member with a label file suffix."""
    with suppress(LowsightError), _open_zip(archive) as zip_file:
        return any(name.lower().endswith(LABEL_SUFFIXES) for name in zip_file.namelist())
    return False


def get_cache_directory(name: str, cache_key: bytes) -> Path:
    """Return the directory for extracted files, named after `name` and a hash of `cache_key`."""
    return to_absolute_path(get_cache_root()) / "datasets" / f"{name[:40]}-{hashlib.sha256(cache_key).hexdigest()[:16]}"


@contextmanager
def _open_zip(archive: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(archive) as zip_file:
            yield zip_file
    except (BadZipFile, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError) as error:
        raise LowsightError(f"{archive} is damaged or incomplete ({error}). Download it again.") from error
    except (NotImplementedError, OSError) as error:
        raise LowsightError(f"Cannot extract {archive}: {error}. {_EXTRACT_HINT}") from error


def _validate_members(zip_file: ZipFile, archive: Path) -> dict[PurePosixPath, ZipInfo]:
    """Return the members to extract, by relative path. Symbolic links are extracted as regular files."""
    entries = zip_file.infolist()
    max_bytes = min(MAX_EXTRACTED_BYTES, max(RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * archive.stat().st_size))
    if len(entries) > MAX_ZIP_FILES or sum(entry.file_size for entry in entries) > max_bytes:
        raise LowsightError(
            f"{archive} contains more than the limit of {MAX_ZIP_FILES:,} files or, for a zip of its size, "
            f"{max_bytes / 2**30:.0f} GB. If you trust it, extract it and pass the directory."
        )
    members: dict[PurePosixPath, ZipInfo] = {}
    for entry in entries:
        name = entry.filename.replace("\\", "/")
        if not entry.flag_bits & _UTF8_NAME_FLAG:
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()  # macOS writes UTF-8 names without setting the flag.
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or any(part[1:2] == ":" for part in path.parts):
            raise LowsightError(f"{archive} contains {name!r}, which is outside its root. Zip the dataset again.")
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise LowsightError(f"{archive} needs a password. {_EXTRACT_HINT}")
        is_metadata = any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
        is_dataset_file = path.parts and not name.endswith("/") and not is_metadata
        if is_dataset_file and members.setdefault(path, entry).CRC != entry.CRC:
            raise LowsightError(f"{archive} contains two different files named {path}. Zip the dataset again.")
    if not members:
        raise LowsightError(f"{archive} is empty.")
    return members


def _require_disk_space(archive: Path, directory: Path, required_bytes: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise LowsightError(
            f"{archive} needs {required_bytes / 2**20:,.0f} MB, but {directory} has only {free_bytes / 2**20:,.0f} MB "
            "free. Free some space, or set LOWSIGHT_CACHE to a directory on another disk."
        )
