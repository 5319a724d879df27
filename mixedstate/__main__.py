"""`python -m mixedstate`."""

from mixedstate.cli import main

main()
