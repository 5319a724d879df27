"""Finding inputs, and writing outputs without harming anything."""

import contextlib
import errno
import glob
import importlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mixedstate.errors import DataError, MixedStateError

PathLike: TypeAlias = str | os.PathLike[str]

VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".vob", ".gif", ".flv", ".wmv", ".ogv"),
    *(".mxf", ".dv", ".3gp", ".y4m", ".h264", ".hevc", ".ivf"),
)
"""The suffixes of the files that are taken for videos."""

# What writing to a full disk, or past a quota or a limit on size, ends in.
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def local_file(path: PathLike) -> Path:
    """Check that a path names a regular, non-empty local file, and return it."""
    file = Path(path)
    if not file.exists():
        if "://" in str(path):
            raise DataError(f"{path}: only local files can be read")
        raise DataError(f"{path}: no such file")
    if not file.is_file():
        raise DataError(f"{path}: not a regular file")
    if file.stat().st_size == 0:
        raise DataError(f"{path}: the file is empty")
    return file


def members(path: PathLike) -> list[Path]:
    """The files that a path stands for: a folder's, its own, or a glob's matches."""
    if Path(path).is_dir():
        return sorted(Path(path).iterdir())
    if Path(path).exists():
        return [Path(path)]
    return sorted(Path(match) for match in glob.glob(os.fspath(path)))


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put a file's name on any of the library's own errors that lacks it."""
    try:
        yield
    except MixedStateError as error:
        if str(path) in str(error):
            raise error from None
        raise type(error)(f"{path}: {error}") from None


@contextlib.contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Turn whatever a decoder raises into a one-line error that names the file.

    Args:
        path: The file that the block reads.
        kind: What it is read as, such as "an image".
    """
    with naming(path):
        try:
            yield
        except (MixedStateError, MemoryError):
            raise
        except Exception as error:
            reason = _reason(error)
            raise DataError(f"{path}: cannot be read as {kind}: {reason}") from error


def _reason(error: Exception) -> str:
    """One line that says what went wrong in another library."""
    system_message = getattr(error, "strerror", None)
    if system_message:
        return str(system_message)
    first_line, _, _ = str(error).partition("\n")
    return first_line or type(error).__name__


def choose_array(names: Sequence[str], variable: str | None) -> str:
    """The name of the array to read: the one asked for, or else the only one."""
    if variable is None:
        if len(names) != 1:
            raise DataError(f"holds the arrays {list(names)}: name one with --variable")
        return names[0]
    if variable not in names:
        raise DataError(f"holds the arrays {list(names)}: none is called {variable!r}")
    return variable


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """An optional library, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DataError(
            f"{purpose} need the {extra} extra: pip install '.[{extra}]'"
        ) from error


def check_output(
    path: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()
) -> Path:
    """Refuse, before any work, a path that is an input or that may not be written."""
    target = Path(path)
    if not target.exists():
        if not target.parent.is_dir():
            raise DataError(f"{path}: the folder {target.parent} does not exist")
        return target

    for source in inputs:
        if any(file.exists() and target.samefile(file) for file in members(source)):
            raise DataError(f"{path}: this is an input, and is never overwritten")
    if not target.is_file():
        raise DataError(f"{path}: exists and is not a regular file")
    if not overwrite:
        raise DataError(
            f"{path}: already exists; pass --overwrite (overwrite=True) to replace it"
        )
    return target


@contextlib.contextmanager
def atomic(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """Give a temporary path, which replaces `path` only if the block succeeds."""
    target = check_output(path, overwrite).resolve()
    # Writers choose their format by the suffix, so the temporary path keeps it.
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        # The block may also print, and a closed pipe is no fault of this file.
        if error.filename is None and error.errno not in _FULL:
            raise
        raise DataError(f"{path}: cannot be written: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str, *, overwrite: bool = False) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path, overwrite) as temporary:
        temporary.write_text(
            text, encoding="utf-8", errors="backslashreplace", newline=""
        )


def to_json(content: object, indent: int | None = None) -> str:
    """Strict JSON. Arrays become lists, and a NaN or an infinity is an error."""
    return json.dumps(
        content, indent=indent, allow_nan=False, default=lambda value: value.tolist()
    )


def describe_numbers(values: object) -> object:
    """Nested lists in which infinities are strings, as strict JSON needs."""
    if values is None:
        return None
    array = np.asarray(values)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    cells = np.where(np.isfinite(array), array.astype(object), array.astype(str))
    return cells.tolist()


def write_document(
    path: PathLike, kind: str, version: int, content: Mapping[str, Any], overwrite: bool
) -> None:
    """Write versioned JSON, with one top-level entry on each line."""
    document = {"format": f"mixedstate.{kind}", "version": version, **content}
    entries = [
        f"  {to_json(key)}: {_format_entry(value)}" for key, value in document.items()
    ]
    text = "{\n" + ",\n".join(entries) + "\n}\n"
    write_text(path, text, overwrite=overwrite)


def _format_entry(value: object) -> str:
    """JSON on one line, except that a list of objects gets a line for each."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        lines = [f"    {to_json(item)}" for item in value]
        return "[\n" + ",\n".join(lines) + "\n  ]"
    return to_json(value)


@contextlib.contextmanager
def read_document(path: PathLike, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """Give the content of a versioned JSON file.

    An error within the block, such as a missing key, is reported as damage to the file.

    Args:
        path: The file.
        kind: What it must hold, such as "model".
        newest: The latest version of the format that the caller can read.
    """
    with reading(path, f"a {kind} file"):
        document = json.loads(local_file(path).read_bytes())
        _check_kind(document, kind)
        try:
            version = document["version"]
            if version not in range(1, newest + 1):
                raise DataError(
                    f"its format version is {version!r}, "
                    f"but this release reads up to {newest}"
                )
            yield document
        except KeyError as error:
            raise DataError(f"the {kind} file is damaged: it lacks {error}") from error


def _check_kind(document: object, kind: str) -> None:
    if not isinstance(document, dict) or not document.get("format"):
        raise DataError(f"not a mixedstate {kind} file")
    found = document["format"]
    if found != f"mixedstate.{kind}":
        raise DataError(f"not a mixedstate {kind} file: its format is {found!r}")
