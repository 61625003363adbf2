"""The operator table, and the factor rules and arithmetic that its rows name."""
