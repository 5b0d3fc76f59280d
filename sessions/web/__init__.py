"""HTTP: the server, its guards and the routes."""
