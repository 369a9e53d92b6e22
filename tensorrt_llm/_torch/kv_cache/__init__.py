"""The page pool and the order of bytes in a page."""
