"""Live counters for the whole run: read from NVML or DCGM, saved as CSV, and served to Prometheus."""
