"""The `mixedstate` command. Commands import the library only when they run, so `--help` loads no JAX."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from mixedstate.cli import demo, fields, fitting, recognition, runtime, segmentation
from mixedstate.errors import MixedStateError

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for _command in (
    demo.demo,
    fitting.fit,
    fields.simulate,
    fields.compare,
    fields.fill,
    recognition.train,
    recognition.recognize,
    recognition.changes,
    segmentation.segment,
    segmentation.layers,
):
    app.command()(_command)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"mixedstate {importlib.metadata.version('mixedstate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_version, is_eager=True, help="Show the version."
        ),
    ] = False,
) -> None:
    """Mixed-state Markov random fields: fit and simulate them, and analyse motion in video.

    Start with: mixedstate demo
    """


def main() -> None:
    """Run the command line. A bad input ends in one line on standard error, and status 1."""
    runtime.set_up()
    try:
        app(prog_name="mixedstate")
    except (MixedStateError, OSError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename
        runtime.complain(
            f"{error.filename}: {error.strerror}"
            if named
            else str(error) or "out of memory"
        )  # type: ignore[union-attr]
        sys.exit(1)
