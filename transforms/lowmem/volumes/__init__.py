"""Scans and masks as files: geometry, slab readers and writers, labels by name."""
