"""Generation: batching, slots, sampling and stops, written once for every back end."""
