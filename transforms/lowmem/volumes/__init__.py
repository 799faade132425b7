"""This package finds scans and labels on disk, reads them slab by slab whatever their format, and writes masks."""
