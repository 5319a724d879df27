"""One job on many files, here or on a cluster, with results that survive an interruption."""

import collections
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from mixedstate.errors import DataError, MixedStateError
from mixedstate.io.files import PathLike, members, to_json

Job = Callable[[str], Mapping[str, Any]]
Record = dict[str, Any]
_OPENING = b'{"file": '
_IN_FLIGHT = 512


def process(
    job: Job,
    paths: Iterable[PathLike],
    *,
    results: PathLike | None = None,
    executor: Any = None,
) -> Iterator[Record]:
    """Run a job on each file, and yield one record for each, in order.

    A record is the job's output with "file" added, or has "error" if that file could not be used.

    Args:
        job: A picklable function from a path to a mapping of plain data. Its `repr` must show its settings,
            and an attribute `other_inputs` may list further files that it reads.
        paths: The files. Workers must see them at the same absolute paths.
        results: A JSON Lines file that records are appended to as they finish. A rerun takes from it
            those whose file and settings are unchanged, and tries failures again.
        executor: A `concurrent.futures` executor or a Dask client. By default the work is done here.
    """
    names = list(dict.fromkeys(os.fspath(path) for path in paths))
    with _journal(results) as (done, journal):

        def begin(name: str) -> tuple[str, str, Any]:
            key = _fingerprint(job, name)
            waiting = executor is not None and key not in done
            return (
                name,
                key,
                executor.submit(_attempt, job, os.path.abspath(name), key)
                if waiting
                else None,
            )

        def keep(name: str, key: str, future: Any) -> None:
            if key not in done:
                done[key] = {
                    "file": name,
                    **(
                        _attempt(job, name, key) if future is None else _outcome(future)
                    ),
                    "key": key,
                }
                if journal is not None:
                    journal.write(to_json(done[key]) + "\n")
                    journal.flush()

        queue, pending = iter(names), collections.deque[tuple[str, str, Any]]()
        try:
            while True:
                while (
                    len(pending) < (1 if executor is None else _IN_FLIGHT)
                    and (name := next(queue, None)) is not None
                ):
                    pending.append(begin(name))
                if not pending:
                    return
                keep(*pending[0])
                name, key, _ = pending.popleft()
                yield {**done.pop(key), "file": name}
        finally:
            for (
                name,
                key,
                future,
            ) in pending:  # finished out of turn, so still worth keeping
                if future is not None and future.done() and not future.cancelled():
                    keep(name, key, future)
                elif future is not None:
                    future.cancel()


def _attempt(job: Job, path: str, key: str) -> Record:
    """The job's output as JSON would return it, so that fresh and resumed records are alike.

    The key is unused but for Dask, which would take an equal call for an answer that it already has.
    """
    try:
        return dict(json.loads(to_json(dict(job(path)))))
    except (MixedStateError, OSError, MemoryError) as error:
        return {"error": str(error) if path in str(error) else f"{path}: {error}"}


def _outcome(future: Any) -> Record:
    try:
        return dict(future.result())
    except Exception as error:
        if type(error).__name__ != "KilledWorker":
            raise
        return {"error": "every worker that tried this file died"}


def _fingerprint(job: Job, name: str) -> str:
    paths = [
        os.path.abspath(path) for path in (name, *getattr(job, "other_inputs", ()))
    ]
    files = [file for path in paths for file in members(path) if file.exists()]
    stamps = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files
    ]
    return hashlib.sha256(
        repr((job, paths, stamps)).encode(errors="backslashreplace")
    ).hexdigest()[:24]


@contextlib.contextmanager
def _journal(
    path: PathLike | None,
) -> Iterator[tuple[dict[str, Record], TextIO | None]]:
    """The successful records in a results file, and the file opened for appending."""
    if path is None:
        yield {}, None
        return
    done, whole = dict[str, Record](), 0
    if Path(path).exists():
        with open(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    record = json.loads(line)
                    key = record["key"]
                    if not line.endswith(b"\n"):
                        break
                    done |= {} if "error" in record else {key: record}
                except (ValueError, KeyError, TypeError) as error:
                    if (
                        isinstance(error, ValueError)
                        and line[-1:] != b"\n"
                        and _OPENING.startswith(line[:9])
                    ):
                        break  # a record cut off by a crash
                    raise DataError(
                        f"{path}: line {number} is not a result, so the file is left as it is"
                    ) from None
                whole += len(line)
    with open(path, "a", encoding="utf-8") as journal:
        journal.truncate(whole)
        yield done, journal
