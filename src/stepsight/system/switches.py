"""`STEPSIGHT_DISABLE` and `STEPSIGHT_DEBUG`. The other settings are apart, since they would slow `import stepsight`."""

import os

OFF = ("", "0", "false", "no", "off", "none")


def disabled() -> bool:
    return _is_on("STEPSIGHT_DISABLE")


def debugging() -> bool:
    return _is_on("STEPSIGHT_DEBUG")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in OFF
