"""The front end for a script that marks no steps. `stepsight run` starts it."""


def start() -> None:
    """Call once torch has been imported."""


def stand_down() -> None:
    """Call when another front end will mark this process's steps."""
