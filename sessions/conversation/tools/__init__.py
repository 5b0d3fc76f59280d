"""Tool calling: the syntax of calls in a prompt, and generating valid calls."""
