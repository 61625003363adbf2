"""What is tried on the best pipeline: other cuts, and a sharding for each stage."""
