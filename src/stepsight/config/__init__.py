"""The options, and what the launcher tells the job."""
