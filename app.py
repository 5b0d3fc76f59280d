"""`python app.py [FLAGS]`, or `gunicorn app:app` set up through SESSIONS_* variables."""

if __name__ == "__main__":
    from sessions.cli import serve

    serve()
else:
    from sessions.web.app import Application
    from sessions.web.server.gunicorn import settings_from_environment

    app = Application(settings_from_environment())
