"""The models' code. Each job is a function of `Choices` and a `Run`, with random weights and synthetic data."""
