"""Score weights on labelled scans."""
