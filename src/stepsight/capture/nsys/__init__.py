"""Recording with Nsight Systems, and removing secrets from its reports."""
