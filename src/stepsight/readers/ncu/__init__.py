"""Nsight Compute's reports and CSV exports. They hold counters for single launches, and no timeline."""
