"""The engine's parts as MONAI transforms, a dataset and an inferer. They are public under `lowmem` itself."""
