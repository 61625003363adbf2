"""Executes a StepProgram on plain tensors."""
