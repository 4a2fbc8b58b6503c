"""`python -m stepsight` is the `stepsight` command."""

from stepsight.cli import main

main()
