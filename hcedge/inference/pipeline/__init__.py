"""Keeping a GPU busy: a decoder process on every core, and one thread that feeds the device whatever is ready."""
