"""The `mixedstate` command.

Commands import the library only when they run, so that `--help` loads no JAX.
"""

import importlib.metadata
import sys
from typing import Annotated

import typer

from mixedstate.cli import demo, fields, fitting, recognition, runtime, segmentation
from mixedstate.errors import explain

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


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mixedstate {importlib.metadata.version('mixedstate')}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option(
        "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
]


@app.callback()
def _options(version: Version = False) -> None:
    """Mixed-state Markov random fields: fit and simulate them, and analyse motion in
    video.

    Start with: mixedstate demo
    """


def main() -> None:
    """Run the command line.

    A bad input ends in one line on standard error, and status 1.
    """
    runtime.set_up()
    try:
        # Commands expand globs themselves: a quoted one is the frames of one clip.
        app(prog_name="mixedstate", windows_expand_args=False)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        runtime.complain(message)
        sys.exit(1)
