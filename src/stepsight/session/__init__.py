"""One window's life in the job's process: when it opens, what records it, and where its results go."""
