"""What each kind of job asks for, and who may run it."""
