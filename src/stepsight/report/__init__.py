"""Shows summaries and comparisons.

`view`, `findings` and `tables` choose a summary's words, `terminal` and `html` lay them out, and `summary` holds the
class that users get. For a comparison, `compare_view` chooses the words and `comparison` does the rest.
"""
