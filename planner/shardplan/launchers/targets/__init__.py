"""One file for each launcher, and what several share."""
