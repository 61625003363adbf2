"""What follows from a graph alone: gradients, batch dimensions, repeated blocks and pipeline chunks."""
