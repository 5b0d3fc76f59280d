"""The routes, request bodies and reply formats of the native API and the compatible APIs."""
