"""Turning an upload and its caption into the tensors that the towers take."""
