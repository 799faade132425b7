"""Keep the volumes that Slicer has opened locally and uploaded, which MONAI Label calls sessions."""

import logging
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from monailabel.utils.sessions import Sessions

from lowmem import LowmemError

logger = logging.getLogger(__name__)


class TidySessions(Sessions):
    """These sessions delete the files of a failed upload. MONAI Label's keep them, and then stumble over them."""

    def add_session(self, data_file: str, expiry: int = 0, uncompress: bool = False, session_id: Any = None) -> Any:
        session_id = session_id or str(uuid.uuid4())
        try:
            return super().add_session(data_file, expiry, uncompress, session_id)
        except Exception as error:  # unpacking a damaged archive can raise almost anything
            self.remove_session(session_id)
            raise LowmemError(f"No session can be made of {Path(data_file).name} ({error}).") from error

    def remove_expired(self) -> int:
        """Delete and count the expired sessions, including those that a killed server left without a `meta.info`."""
        removed = 0
        for folder in Path(self.store_path).glob("*"):
            with suppress(OSError):
                if folder.is_dir() and 0 < self._expiry_time(folder) < time.time():
                    logger.info("The session %s has expired.", folder.name)
                    self.pop(folder.name, None)
                    shutil.rmtree(folder)
                    removed += 1
        return removed

    def _expiry_time(self, folder: Path) -> float:
        """Return the Unix time at which a session expires. It is 0 if it never does, or if the folder is no session."""
        with suppress(ValueError):
            if session := self.get_session(folder.name, update_ts=False, fetch_cache=False):
                return session.last_access_ts + session.expiry if session.expiry else 0
        with suppress(ValueError):
            uuid.UUID(folder.name)
            return folder.stat().st_mtime + self.expiry
        return 0
