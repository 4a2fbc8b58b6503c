"""The front end for a server's handlers, in which each call is a step."""
