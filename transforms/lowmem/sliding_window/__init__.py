"""Run a network over a grid one window at a time, and blend the overlaps."""
