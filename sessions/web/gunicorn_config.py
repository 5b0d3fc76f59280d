"""The settings for starting gunicorn by hand: `-c python:sessions.web.gunicorn_config`."""

from sessions.web.server import gunicorn

globals().update(gunicorn.gunicorn_settings(gunicorn.settings_from_environment()))
