"""Finding inputs, and writing outputs without harming anything."""

import contextlib
import glob
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mixedstate.errors import DataError, MixedStateError

PathLike = str | os.PathLike[str]


def local_file(path: PathLike) -> Path:
    """The path of a regular, non-empty local file."""
    file = Path(path)
    if "://" in str(path) and not file.exists():
        raise DataError(f"{path}: only local files can be read")
    if not file.is_file():
        raise DataError(
            f"{path}: {'not a regular file' if file.exists() else 'no such file'}"
        )
    if file.stat().st_size == 0:
        raise DataError(f"{path}: the file is empty")
    return file


def members(path: PathLike) -> list[Path]:
    """The files that a path stands for: itself, those in a folder, or those that a glob matches."""
    if Path(path).is_dir():
        return sorted(Path(path).iterdir())
    return (
        [Path(path)]
        if Path(path).exists()
        else sorted(map(Path, glob.glob(os.fspath(path))))
    )


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put a file's name on any of the library's own errors that lacks it."""
    try:
        yield
    except MixedStateError as error:
        raise (
            error if str(path) in str(error) else type(error)(f"{path}: {error}")
        ) from None


@contextlib.contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """The same, and turn whatever a decoder raises into one such line."""
    with naming(path):
        try:
            yield
        except MixedStateError:
            raise
        except Exception as error:
            reason = (
                getattr(error, "strerror", None)
                or str(error).partition("\n")[0]
                or type(error).__name__
            )
            raise DataError(f"{path}: cannot be read as {kind}: {reason}") from error


def check_output(
    path: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()
) -> Path:
    """Refuse, before any work, a path that is an input or that may not be written."""
    target = Path(path)
    if target.exists():
        if any(
            file.exists() and target.samefile(file)
            for source in inputs
            for file in members(source)
        ):
            raise DataError(f"{path}: this is an input, and is never overwritten")
        if not target.is_file():
            raise DataError(f"{path}: exists and is not a regular file")
        if not overwrite:
            raise DataError(
                f"{path}: already exists; pass --overwrite (overwrite=True) to replace it"
            )
    elif not target.parent.is_dir():
        raise DataError(f"{path}: the folder {target.parent} does not exist")
    return target


@contextlib.contextmanager
def atomic(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """A temporary path with the same suffix, which replaces `path` only if the block succeeds."""
    target = check_output(path, overwrite).resolve()
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.filename is None or isinstance(error, BrokenPipeError):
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


def write_document(
    path: PathLike, kind: str, version: int, content: Mapping[str, Any], overwrite: bool
) -> None:
    """Write versioned JSON, one top-level entry a line."""
    document = {"format": f"mixedstate.{kind}", "version": version, **content}

    def entry(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return (
                "[\n" + ",\n".join(f"    {to_json(item)}" for item in value) + "\n  ]"
            )
        return to_json(value)

    lines = ",\n".join(
        f"  {to_json(key)}: {entry(value)}" for key, value in document.items()
    )
    write_text(path, f"{{\n{lines}\n}}\n", overwrite=overwrite)


@contextlib.contextmanager
def read_document(path: PathLike, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """The content of a versioned JSON file. An error within the block is reported as damage to it."""
    with reading(path, f"a {kind} file"):
        document = json.loads(local_file(path).read_bytes())
        found = document.get("format") if isinstance(document, dict) else None
        if found != f"mixedstate.{kind}":
            raise DataError(
                f"not a mixedstate {kind} file"
                + (f": its format is {found!r}" if found else "")
            )
        try:
            if document["version"] not in range(1, newest + 1):
                raise DataError(
                    f"its format version is {document['version']!r}, but this release reads up to {newest}"
                )
            yield document
        except KeyError as error:
            raise DataError(f"the {kind} file is damaged: it lacks {error}") from error
