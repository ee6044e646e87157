"""`lakewright report` shows the fleet and each of its tables on one HTML page that needs nothing else."""
