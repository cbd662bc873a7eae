"""The PyTorch reference: open_clip's towers, the head, and the files that they come from."""
