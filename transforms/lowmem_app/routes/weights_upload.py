"""Check an upload to `PUT /model/NAME`, and keep a backup. MONAI Label would just overwrite the served weights."""

import shutil
from pathlib import Path
from typing import Any

from fastapi import UploadFile
from monailabel.endpoints import model as routes
from monailabel.interfaces.utils.app import app_instance

from lowmem import LowmemError
from lowmem.models.checkpoint import read_checkpoint
from lowmem.training.publishing import keep_served_weights
from lowmem.utils.atomic import atomic_write
from lowmem_app.utils.http_errors import as_http_errors


def check_uploaded_weights() -> None:
    routes.update_model = _update_model


def _update_model(_: object, name: str, upload: UploadFile) -> dict[str, Any]:
    model = app_instance().model(name)
    with as_http_errors(), atomic_write(model.published_path) as file:
        shutil.copyfileobj(upload.file, file)
        file.flush()
        try:
            read_checkpoint(Path(file.name))
        except LowmemError as error:
            raise LowmemError(str(error).replace(file.name, upload.filename or "The upload")) from error
        keep_served_weights(model)
    return app_instance().model_info(name)
