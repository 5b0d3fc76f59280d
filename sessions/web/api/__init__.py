"""Other servers' APIs, each a translation to and from the one request and its events."""
