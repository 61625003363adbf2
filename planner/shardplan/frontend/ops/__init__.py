"""The operators that shardplan adds to torch, so that a trace holds each as one node."""
