"""The StepProgram: a training step as instructions, which the simulator prices and the runtime executes."""
