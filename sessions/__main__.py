"""The entry point of `python -m sessions`."""

from sessions.cli import main

main(prog_name="sessions")
