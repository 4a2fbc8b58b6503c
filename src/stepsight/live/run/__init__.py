"""Where a whole run's wall clock went: its parts, stalls and trends, and the file that holds them."""
