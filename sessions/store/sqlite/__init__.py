"""The database file: connections, migrations, faults and erasure."""
