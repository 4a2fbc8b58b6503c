"""Saving an open window when the job gets SIGTERM."""
