"""Front ends: they say where steps and phases begin and end, and leave the rest to the session."""
