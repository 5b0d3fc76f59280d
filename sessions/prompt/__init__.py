"""From messages to a prompt's tokens. Nothing here knows the database."""
