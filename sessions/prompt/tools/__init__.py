"""The syntax of tools, calls and results in a prompt."""
