"""Model runtimes behind one protocol, and the code that finds and converts models for them."""
