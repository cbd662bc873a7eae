"""Measuring a model: its accuracy, its parity with the reference, and its latency."""
