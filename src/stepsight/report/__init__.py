"""Showing a summary. `view`, `findings` and `tables` choose the words; `terminal` and `html` lay them out."""
