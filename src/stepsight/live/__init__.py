"""Readings of the whole run: step times, and counters from NVML or DCGM, saved as CSV and served to Prometheus."""
