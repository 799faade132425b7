"""Between MONAI Label and `lowmem`."""
