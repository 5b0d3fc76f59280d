"""The commands that call a running server through the Python client."""
