"""Always-on counters: NVML, DCGM and Prometheus."""
