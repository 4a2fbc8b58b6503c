"""NVIDIA's DCGM: dcgm-exporter's pages and counters files, and live counters from them."""
