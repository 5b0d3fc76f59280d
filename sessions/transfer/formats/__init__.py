"""One reader for each format. Each turns a conversation into the record of `record.py`."""
