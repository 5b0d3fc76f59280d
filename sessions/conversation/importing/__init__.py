"""Reading files for `sessions import`. `reading.py` is the entry, and `kinds.py` the formats."""
