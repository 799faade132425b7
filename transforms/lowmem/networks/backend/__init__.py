"""Run a network faster on a CPU, with kernels that are compiled for that CPU when they are first needed."""
