"""One job on many files, with results that survive an interruption."""

import collections
import contextlib
import hashlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from mixedstate.errors import DataError, explain
from mixedstate.io.files import PathLike, members, to_json

Job: TypeAlias = Callable[[str], Mapping[str, Any]]
"""A function from a path to a mapping of plain data."""
Record: TypeAlias = dict[str, Any]
"""One file's line of a results file."""

# How every line of a results file begins.
_RECORD_START = b'{"file": '
# Enough tasks to keep a cluster busy, and few enough to bound the results held.
_MAX_PENDING = 512
# How many hexadecimal digits of the hash make a record's key.
_KEY_LENGTH = 24


@runtime_checkable
class Future(Protocol):
    """What the futures of `concurrent.futures` and of Dask have in common."""

    def result(self) -> Record: ...
    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def cancel(self) -> object: ...


@runtime_checkable
class Executor(Protocol):
    """A `concurrent.futures` executor or a Dask client."""

    def submit(self, function: Callable[..., Record], /, *args: Any) -> Future: ...


class _Task(NamedTuple):
    """One file's work. It has a future only if it was sent to an executor."""

    name: str
    key: str
    future: Future | None


class _Results:
    """The finished records by their keys, and the file to which new ones are added.

    Several runs may share the file, so each reads or appends only under a lock.
    """

    def __init__(self, path: PathLike | None) -> None:
        self.records: dict[str, Record] = {}
        self._path = path
        if path is None:
            return
        with _locked(path) as file:
            self.records, intact_bytes = _read_records(file, path)
            # Drop a last line that a crash cut off.
            file.truncate(intact_bytes)

    def add(self, record: Record) -> None:
        self.records[record["key"]] = record
        if self._path is None:
            return
        with _locked(self._path) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                # Another run has crashed within a line.
                file.truncate(_read_records(file, self._path)[1])
            file.write(to_json(record).encode() + b"\n")


def process(
    job: Job,
    paths: Iterable[PathLike],
    *,
    results: PathLike | None = None,
    executor: Executor | None = None,
) -> Iterator[Record]:
    """Run a job on each file, and yield one record for each, in order.

    A record is the job's output with "file" added, or has "error" if that file could
    not be used.

    Args:
        job: A picklable function from a path to a mapping of plain data. Its `repr`
            must show its settings, and an attribute `other_inputs` may list further
            files that it reads.
        paths: The files. Workers must see them at the same absolute paths.
        results: A JSON Lines file that records are appended to as they finish. A rerun
            takes from it those whose file and settings are unchanged, and tries
            failures again.
        executor: A `concurrent.futures` executor or a Dask client. By default the work
            is done in this process.
    """
    unique_names = dict.fromkeys(os.fspath(path) for path in paths)
    names = iter(unique_names)
    max_pending = 1 if executor is None else _MAX_PENDING
    pending: collections.deque[_Task] = collections.deque()

    finished = _Results(results)
    try:
        while True:
            for name in itertools.islice(names, max_pending - len(pending)):
                pending.append(_start(job, name, executor, finished))
            if not pending:
                return
            # The task stays in the queue while we wait, so that an interruption
            # cancels it with the others.
            _finish(job, pending[0], finished)
            task = pending.popleft()
            record = finished.records.pop(task.key)
            yield {**record, "file": task.name}
    finally:
        _keep_or_cancel(job, pending, finished)


def _start(job: Job, name: str, executor: Executor | None, finished: _Results) -> _Task:
    """Send a file to the executor, if there is one and the result is not yet known."""
    key = _fingerprint(job, name)
    if executor is None or key in finished.records:
        return _Task(name, key, None)
    future = executor.submit(_attempt, job, os.path.abspath(name), key)
    return _Task(name, key, future)


def _finish(job: Job, task: _Task, finished: _Results) -> None:
    """Run a task or wait for it, and add its record to the results."""
    if task.key in finished.records:
        return
    if task.future is None:
        output = _attempt(job, task.name, task.key)
    else:
        output = _wait_for(task.future)
    finished.add({"file": task.name, **output, "key": task.key})


def _keep_or_cancel(job: Job, tasks: Iterable[_Task], finished: _Results) -> None:
    """After an early end, keep the results that are ready and cancel the rest."""
    for task in tasks:
        if task.future is None:
            continue
        if task.future.done() and not task.future.cancelled():
            _finish(job, task, finished)
        else:
            task.future.cancel()


def _attempt(job: Job, path: str, key: str) -> Record:
    """Run the job on one file, and turn a bad input into an "error" entry.

    The key is passed only for Dask, which reuses the result of a call with equal
    arguments, and so would miss that the file has changed.
    """
    try:
        output = dict(job(path))
        # Going through JSON makes a fresh record equal to one read back by a rerun.
        return dict(json.loads(to_json(output)))
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        if path not in message:
            message = f"{path}: {message}"
        return {"error": message}


def _wait_for(future: Future) -> Record:
    try:
        return dict(future.result())
    except Exception as error:
        # Dask is optional, so its exception is recognised by name.
        if type(error).__name__ != "KilledWorker":
            raise
        return {"error": "every worker that tried this file died"}


def _fingerprint(job: Job, name: str) -> str:
    """A hash of the job's settings, and of the size and date of each input file."""
    inputs = (name, *getattr(job, "other_inputs", ()))
    paths = [os.path.abspath(path) for path in inputs]
    stamps = []
    for path in paths:
        for file in members(path):
            if file.exists():
                status = file.stat()
                stamps.append((file.name, status.st_size, status.st_mtime_ns))
    description = repr((job, paths, stamps)).encode(errors="backslashreplace")
    return hashlib.sha256(description).hexdigest()[:_KEY_LENGTH]


@contextlib.contextmanager
def _locked(path: PathLike) -> Iterator[io.BufferedRandom]:
    """A results file, open for reading and appending, which no other run may touch."""
    from filelock import FileLock

    target = Path(path).resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    with lock, open(path, "a+b") as file:
        yield file


def _read_records(
    file: io.BufferedRandom, path: PathLike
) -> tuple[dict[str, Record], int]:
    """The successful records in a results file, and the size of its complete lines."""
    records: dict[str, Record] = {}
    intact_bytes = 0
    file.seek(0)
    for number, line in enumerate(file, 1):
        try:
            record = json.loads(line)
            key = record["key"]
            if not line.endswith(b"\n"):
                break
            if "error" not in record:
                records[key] = record
        except (ValueError, KeyError, TypeError) as error:
            if isinstance(error, ValueError) and _is_cut_off_record(line):
                break
            raise DataError(
                f"{path}: line {number} is not a result, so the file is left as it is"
            ) from None
        intact_bytes += len(line)
    return records, intact_bytes


def _is_cut_off_record(line: bytes) -> bool:
    """Whether a line begins as a record does, and lacks its end."""
    start = line[: len(_RECORD_START)]
    return _RECORD_START.startswith(start) and not line.endswith(b"\n")
