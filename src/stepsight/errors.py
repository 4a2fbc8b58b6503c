"""The errors that stepsight raises on purpose."""


class StepsightError(Exception):
    """Its message names the cause and the remedy, and is shown without a traceback."""


class SettingsError(StepsightError, ValueError):
    """An argument or flag has a value that can't be used."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, StepsightError) else f"{type(error).__name__}: {error}"
