"""Training the head on frozen features."""
