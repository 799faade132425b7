"""Scans and labels in a compressed, chunked store on disk."""
