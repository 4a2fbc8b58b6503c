"""Marking steps and recording windows, inside the job. Nothing here imports torch before the job has."""
