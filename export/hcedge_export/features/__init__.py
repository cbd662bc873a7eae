"""Computing the frozen towers' features, and caching them on disk."""
