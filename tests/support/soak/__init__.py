"""The parts of the soak test, which tests/slow/test_soak.py drives."""
