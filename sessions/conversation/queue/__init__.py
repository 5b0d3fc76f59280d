"""The requests in progress: their order and limits, and following or stopping them."""
