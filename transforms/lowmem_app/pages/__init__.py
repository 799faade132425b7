"""Serve the pages that a browser shows: the status page, the review of a mask, and the list of routes."""
