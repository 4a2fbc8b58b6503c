"""Findings about a GPU that is busy with wasteful work. Each says how long every kernel would take after its fix."""
