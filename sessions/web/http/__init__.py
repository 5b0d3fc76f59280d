"""What all routes share: routing, authentication, bodies, streams and errors."""
