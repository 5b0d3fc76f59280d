"""Small mechanisms that several layers need, each written once."""
