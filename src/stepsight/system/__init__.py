"""Processes, sockets and messages. Nothing here knows what a window is."""
