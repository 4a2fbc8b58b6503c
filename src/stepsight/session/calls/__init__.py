"""Steps that overlap: the calls of a server's handlers."""
