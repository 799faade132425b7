"""The cache keeps scans and labels on disk in compressed chunks, so that any region can be read on its own."""
