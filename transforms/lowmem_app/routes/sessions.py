"""MONAI Label's sessions, which would keep the files of one that failed, and then stumble over its folder."""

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
    def add_session(self, data_file: str, expiry: int = 0, uncompress: bool = False, session_id: Any = None) -> Any:
        session_id = session_id or str(uuid.uuid4())
        try:
            return super().add_session(data_file, expiry, uncompress, session_id)
        except Exception as error:  # unpacking a damaged archive can raise almost anything
            self.remove_session(session_id)
            raise LowmemError(f"No session can be made of {Path(data_file).name} ({error}).") from error

    def remove_expired(self) -> int:
        """One that a killed server left without its `meta.info` expires too."""
        removed = 0
        for folder in Path(self.store_path).glob("*"):
            with suppress(OSError):
                if folder.is_dir() and 0 < self._end_of(folder) < time.time():
                    logger.info("The session %s has expired.", folder.name)
                    self.pop(folder.name, None)
                    shutil.rmtree(folder)
                    removed += 1
        return removed

    def _end_of(self, folder: Path) -> float:
        """0 if it never ends, as for a folder that is no session's."""
        with suppress(ValueError):
            if session := self.get_session(folder.name, update_ts=False, fetch_cache=False):
                return session.expiry and session.last_access_ts + session.expiry
        with suppress(ValueError):
            uuid.UUID(folder.name)
            return folder.stat().st_mtime + self.expiry
        return 0
