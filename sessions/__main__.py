from sessions.cli import main

main(prog_name="sessions")
