"""Turning a model into a bundle whose variants have passed the parity gate."""
