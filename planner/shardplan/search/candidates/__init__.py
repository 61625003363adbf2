"""The meshes, recipes and pipelines that the search tries."""
