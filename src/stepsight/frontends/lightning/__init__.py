"""What follows a Lightning Trainer. The callback itself is in `stepsight.lightning`."""
