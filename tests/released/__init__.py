"""Holds every commit to what the releases offered and stored. `record.py` adds a release."""
