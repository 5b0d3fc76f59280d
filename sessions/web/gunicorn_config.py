"""The settings for starting gunicorn by hand: `-c python:sessions.web.gunicorn_config`."""

from sessions.web import server

globals().update(server.gunicorn_settings(server.settings_from_environment()))
