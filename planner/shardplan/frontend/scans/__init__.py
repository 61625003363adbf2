"""State-space and linear-attention layers: their scans as operators, in a trace and on real tensors."""
