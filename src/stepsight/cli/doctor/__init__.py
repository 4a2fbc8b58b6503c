"""`stepsight doctor`."""
