"""Prints a section of Markdown for each command, from the command's own help."""

import typer.main

from mixedstate.cli import app

# A fixed width keeps the page independent of the terminal that builds it.
WIDTH = 100

for name, command in typer.main.get_command(app).commands.items():
    context = typer.Context(
        command, info_name=f"mixedstate {name}", terminal_width=WIDTH
    )
    print(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
