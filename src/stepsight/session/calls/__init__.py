"""Windows of a server's calls, which overlap."""
