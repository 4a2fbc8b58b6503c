"""What holds a job up without showing in a trace: Python's collector, and torch's compiler."""
