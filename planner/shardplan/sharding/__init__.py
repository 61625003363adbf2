"""What can be decided: strategies, parameter storage, recipes, recompute, and the config that holds them."""
