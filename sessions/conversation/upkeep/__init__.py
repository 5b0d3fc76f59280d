"""What runs between requests: prefetch, memory, expiry and the erasure of KV cache files."""
