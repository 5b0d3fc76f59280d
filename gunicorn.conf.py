"""What `gunicorn app:app` reads when started in this folder."""

from sessions.web.gunicorn_config import *  # noqa: F403
