"""Model runtimes behind one protocol, and finding and converting what they load."""
