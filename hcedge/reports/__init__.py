"""Reports as tables and as self-contained HTML pages, which have no scripts and make no requests."""
