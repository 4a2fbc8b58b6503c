"""Showing a summary. `view` chooses the words and figures; `terminal` and `html` lay them out."""
