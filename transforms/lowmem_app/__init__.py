"""Serve `lowmem` as a MONAI Label app. Only this package imports MONAI Label."""
