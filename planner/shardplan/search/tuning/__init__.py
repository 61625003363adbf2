"""What is tried on the best plans once the search has found them, and what each technique gained."""
