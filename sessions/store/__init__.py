"""The conversation store on SQLite. No other package contains SQL."""
