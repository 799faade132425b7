"""MONAI Label builds the app from this file, in the server and in each of its tasks."""

import os

from monailabel.interfaces.app import MONAILabelApp

from lowmem_app import app, server


class RadiologyLowmem(app.RadiologyLowmem, MONAILabelApp):
    """This app keeps its files in the user's folder, and none in the installation."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        super().__init__(os.environ[server.APP_DIR], studies, conf)
