"""From a graph and a mesh to a Problem, and the search over meshes, micro-batches and recompute."""
