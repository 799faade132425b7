"""MONAI Label starts the app that this file names. Its code is installed, so a copy of this folder follows upgrades."""

from lowmem_app.app import RadiologyLowmem

__all__ = ["RadiologyLowmem"]
