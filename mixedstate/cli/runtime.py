"""The process around a command: its cache, its messages and its progress."""

import atexit
import contextlib
import dataclasses
import gc
import glob
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
import typer

from mixedstate.errors import DataError, explain

if TYPE_CHECKING:
    from mixedstate.io.batch import Executor, Record
    from mixedstate.io.files import PathLike
    from mixedstate.io.frames import Frames, Timed
    from mixedstate.io.selection import Clip
    from mixedstate.table import Table

# The most compiled code that is kept between runs.
_CACHE_BYTES = 2**28
_DAMAGED_ENTRY = re.compile(
    r"Error reading persistent compilation cache entry for '(?P<name>[^']+)'"
)
# How long to wait for a Dask scheduler to answer.
_CONNECT_SECONDS = 10


def set_up() -> None:
    """Prepare the process. This must come before NumPy and JAX are imported."""
    _set_up_messages()
    signal.signal(signal.SIGTERM, _exit_tidily)
    # OpenBLAS's idle threads spin, and our matrices are too small to need them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing and tracing make many objects that last. The collector would scan them
    # again and again, and once more as the process ends.
    gc.set_threshold(50_000, 20)
    atexit.register(gc.freeze)
    # A cache that cannot be used only costs time.
    with contextlib.suppress(OSError):
        _set_up_cache()


def _exit_tidily(number: int, _: object) -> None:
    """End by an exception, so that files which are half written are removed."""
    sys.exit(128 + number)


def _set_up_messages() -> None:
    """Make each warning one line, and silence those that a user cannot act on."""

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if damaged := _DAMAGED_ENTRY.match(str(message)):
            # JAX writes an entry only where there is none.
            for entry in _cache_folder().glob(f"{glob.escape(damaged['name'])}-*"):
                entry.unlink(missing_ok=True)
        elif "persistent compilation cache" not in str(message):
            complain(str(message), "warning")

    warnings.showwarning = show_warning
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # A file's name may hold characters that the terminal cannot encode.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _cache_folder() -> Path:
    return platformdirs.user_cache_path("mixedstate") / "compiled"


def _set_up_cache() -> None:
    """Have JAX keep compiled code between runs."""
    folder = _cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove_oldest(folder, keep_bytes=_CACHE_BYTES)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _remove_oldest(folder: Path, keep_bytes: int) -> None:
    entries = list(os.scandir(folder))
    entries.sort(key=lambda entry: entry.stat().st_mtime, reverse=True)
    total = 0
    for entry in entries:
        total += entry.stat().st_size
        if total > keep_bytes:
            os.remove(entry.path)


def complain(message: str, kind: str = "error") -> None:
    """Report an error or a warning, as one line on standard error."""
    tell(f"mixedstate: {kind}: {message}")


def tell(message: str) -> None:
    """Print a message on standard error, with any control characters made visible."""
    escaped = "".join(_escape(character) for character in message)
    print(escaped, file=sys.stderr)


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def show(result: object, as_json: bool = False) -> None:
    """Print a result on standard output, at once."""
    from mixedstate.io.files import to_json

    if as_json:
        result = to_json(result)
    print(result, flush=True)


def show_table(table: "Table", as_json: bool) -> None:
    """Print a table, or as JSON an object for each row."""
    for result in table.rows() if as_json else [table]:
        show(result, as_json)


@contextlib.contextmanager
def progress(
    description: str, total: int | None = None
) -> Iterator[Callable[[], None]]:
    """Give a function that counts one unit of work. A bar shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return

    import rich.console
    import rich.progress

    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=rich.console.Console(stderr=True, soft_wrap=True),
        transient=True,
        # Results that go to a file or a pipe must not be diverted to the terminal.
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


@contextlib.contextmanager
def counted(frames: "Frames") -> Iterator["Frames"]:
    """Give the same frames, with a bar that counts them as they are read."""
    with progress("Frames read") as advance:

        def source() -> Iterator["Timed"]:
            for item in frames.timed():
                advance()
                yield item

        yield dataclasses.replace(frames, source=source)


def in_turn(
    clips: "Sequence[Clip]", command: "Callable[[Clip], None]", as_json: bool
) -> None:
    """Run a command on each clip. Of several, each gets a heading, and may fail."""
    from mixedstate.io.files import naming

    if len(clips) == 1:
        command(clips[0])
        return
    any_failed = False
    for clip in map(str, clips):
        if not as_json:
            show(f"==> {''.join(map(_escape, clip))} <==")
        try:
            with naming(clip):
                command(clip)
        except Exception as error:
            message = explain(error)
            if message is None or isinstance(error, BrokenPipeError):
                raise
            complain(message)
            if as_json:
                show({"file": clip, "error": message}, as_json=True)
            any_failed = True
    if any_failed:
        raise typer.Exit(1)


def each_file(
    job: "Callable[[Clip], Record]",
    clips: "Sequence[Clip]",
    results: Path | None,
    scheduler: str | None,
    fail: bool = True,
) -> Iterator["Record"]:
    """Run a job on each clip and yield its record, reporting failures as they come.

    Args:
        job: What to do with a clip.
        clips: What `as_clips` returns: either paths, or one list of stills.
        results: The value of `--results`.
        scheduler: The value of `--scheduler`.
        fail: Whether to exit with status 1 at the end if any clip failed.
    """
    from mixedstate.io.batch import process

    if isinstance(clips[0], list):
        stills = clips[0]
        if results or scheduler:
            raise typer.BadParameter(
                "with --results or --scheduler, "
                "give stills as a folder or a quoted glob"
            )
        yield {"file": stills[0], **job(stills)}
        return

    paths = [str(clip) for clip in clips]
    any_failed = False
    with _connect(scheduler) as executor, progress("Files", len(paths)) as advance:
        for record in process(job, paths, results=results, executor=executor):
            if "error" in record:
                complain(record["error"])
                any_failed = True
            advance()
            yield record
    if any_failed and fail:
        raise typer.Exit(1)


def _connect(
    address: str | None,
) -> "contextlib.AbstractContextManager[Executor | None]":
    """A Dask client, or without an address a context that gives None."""
    if address is None:
        return contextlib.nullcontext()
    try:
        from distributed import Client

        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except ImportError as error:
        raise DataError(
            "--scheduler needs the dask extra: pip install '.[dask]'"
        ) from error
    except (OSError, ValueError) as error:
        raise DataError(f"{address}: no Dask scheduler answers there") from error


def flattened(
    clips: "Iterable[PathLike | list[str]]", *others: "PathLike | list[Path] | None"
) -> "list[PathLike]":
    """Every input path of a command, from its clips and the options that were given."""
    paths: list[PathLike] = []
    for value in (*clips, *others):
        if isinstance(value, list):
            paths.extend(value)
        elif value:
            paths.append(value)
    return paths
