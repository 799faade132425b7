"""MONAI Label starts the app from this file. Its code is installed, so a copy of this folder follows upgrades."""

from monailabel.interfaces.app import MONAILabelApp

from lowmem_app import app


class RadiologyLowmem(app.RadiologyLowmem, MONAILabelApp):
    """Override methods here to change your copy. MONAI Label starts only a class with `MONAILabelApp` as a base."""
