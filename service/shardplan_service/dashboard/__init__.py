"""The dashboard: `markup/`, `styles/` and `scripts/`, put together as a served page or as one offline file."""
