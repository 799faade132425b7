"""Offer the engine as MONAI transforms, a dataset and an inferer, which are public under `lowmem` itself."""
