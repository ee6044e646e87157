"""The `orders` workload on lakewright, its peers and bare pyarrow, in one run."""
