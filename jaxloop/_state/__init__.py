"""Rules on states and batches of any type."""
