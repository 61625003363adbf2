"""Time and memory of a StepProgram. Every figure that a user sees comes from here."""
