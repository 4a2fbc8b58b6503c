"""The parts of the front end for the transformers Trainer."""
