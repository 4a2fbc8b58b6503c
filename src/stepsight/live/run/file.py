"""`RunFile`: one run's run-*.json."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from stepsight.summary.run import Run


class RunFile:
    """Is replaced whole at each save, so that a reader, or a kill, never finds half of it.

    Attributes:
        outcome: A sentence on the latest save. A full disk is worth no warning, since the next save may work.
    """

    def __init__(self, out_dir: Path) -> None:
        # To the microsecond, since jobs in containers can share a folder, a second and a process id.
        self._file = out_dir / f"run-{datetime.now():%Y%m%d-%H%M%S-%f}.json"
        self.outcome = "The run's figures have not been saved: the disk is not responding."

    def save(self, run: Run | None) -> None:
        if run is None:
            return
        unfinished = self._file.with_name(f".{self._file.stem}.tmp")
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(run.to_json(), encoding="utf-8")
            unfinished.replace(self._file)
            self.outcome = f"The run's figures are saved in {self._file}"
        except OSError as error:
            self.outcome = f"The run's figures could not be saved in {self._file.parent}: {error.strerror}."
            with suppress(OSError):
                unfinished.unlink()

    def remove(self) -> None:
        with suppress(OSError):
            self._file.unlink()
