"""A module to a Graph, through torch.export."""
