"""The server process: gunicorn, its sockets, and systemd."""
