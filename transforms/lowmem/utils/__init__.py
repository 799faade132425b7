"""These helpers for files, processes and progress know nothing of scans or models."""
