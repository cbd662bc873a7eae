"""Reports as self-contained HTML pages, with no scripts and no requests."""
