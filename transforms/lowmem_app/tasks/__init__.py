"""Implement MONAI Label's tasks: Run, Train, batches, scribbles and active learning."""
