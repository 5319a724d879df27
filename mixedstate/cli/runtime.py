"""The process around a command: its cache, its messages and its progress."""

import contextlib
import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
import typer

from mixedstate.errors import DataError

if TYPE_CHECKING:
    from mixedstate.io.batch import Job, Record
    from mixedstate.io.frames import Frames, Timed

_CACHE_BYTES = 2**28


def set_up() -> None:
    """Keep compiled code between runs. JAX reads these settings when it is first imported."""
    warnings.showwarning = lambda message, *_, **__: complain(str(message), "warning")
    warnings.filterwarnings("ignore", ".*persistent compilation cache")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # its idle threads spin, and our matrices are small
    folder = platformdirs.user_cache_path("mixedstate") / "compiled"
    with contextlib.suppress(OSError):  # a cache that cannot be used only costs time
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries, total = (
            sorted(
                (-e.stat().st_mtime, e.stat().st_size, e.path)
                for e in os.scandir(folder)
            ),
            0,
        )
        for _, size, path in entries:
            if (total := total + size) > _CACHE_BYTES:
                os.remove(path)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def complain(message: str, kind: str = "error") -> None:
    """One line on standard error."""
    tell(f"mixedstate: {kind}: {message}")


def tell(message: str) -> None:
    """A message on standard error, with any control characters in file names made visible."""
    print(
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in message),
        file=sys.stderr,
    )


def show(result: object, as_json: bool = False) -> None:
    """A result on standard output, at once."""
    from mixedstate.io.files import to_json

    print(to_json(result) if as_json else result, flush=True)


@contextlib.contextmanager
def progress(
    description: str, total: int | None = None
) -> Iterator[Callable[[], None]]:
    """A function that counts one unit of work. The bar appears only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(
        *columns,
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


@contextlib.contextmanager
def counted(frames: "Frames") -> Iterator["Frames"]:
    """The same frames, with a bar that counts them as they are read."""
    with progress("Frames read") as advance:

        def source() -> Iterator["Timed"]:
            for item in frames.timed():
                advance()
                yield item

        yield dataclasses.replace(frames, source=source)


def each_file(
    job: "Job",
    clips: Sequence[Any],
    results: Path | None,
    scheduler: str | None,
    fail: bool = True,
) -> Iterator["Record"]:
    """The record of each clip. Failures are reported as they come, and end in status 1 if `fail`."""
    from mixedstate.io.batch import process

    if not isinstance(clips[0], str):  # the stills of one clip
        if results or scheduler:
            raise typer.BadParameter(
                "with --results or --scheduler, give stills as a folder or a quoted glob"
            )
        yield {"file": clips[0][0], **job(clips[0])}
        return
    failures = 0
    with _cluster(scheduler) as executor, progress("Files", len(clips)) as advance:
        for record in process(job, clips, results=results, executor=executor):
            if "error" in record:
                complain(record["error"])
                failures += 1
            advance()
            yield record
    if failures and fail:
        raise typer.Exit(1)


def _cluster(address: str | None) -> Any:
    if address is None:
        return contextlib.nullcontext()
    try:
        from distributed import Client

        return Client(address, timeout=10, set_as_default=False)
    except ImportError as error:
        raise DataError(
            "--scheduler needs the dask extra: pip install '.[dask]'"
        ) from error
    except (OSError, ValueError) as error:
        raise DataError(f"{address}: no Dask scheduler answers there") from error


def flattened(clips: Iterable[Any], *others: object) -> list[Any]:
    """Every input path of a command."""
    return [
        path
        for clip in (*clips, *others)
        if clip
        for path in (clip if isinstance(clip, list) else [clip])
    ]
