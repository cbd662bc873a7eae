"""One description of a tower as plain weights, and its one forward pass in PyTorch."""
