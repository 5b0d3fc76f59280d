"""The SQLite database. No other package knows SQL."""
