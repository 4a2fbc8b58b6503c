"""`STEPSIGHT_DISABLE`. It is apart from the other settings, which `import stepsight` would be slow to load."""

import os

OFF = ("", "0", "false", "no", "off", "none")


def disabled() -> bool:
    return os.environ.get("STEPSIGHT_DISABLE", "").strip().lower() not in OFF
