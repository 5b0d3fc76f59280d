"""What `make` runs to fill .venv. Only `needs_torch` imports more than the standard library."""
