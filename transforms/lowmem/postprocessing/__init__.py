"""Turn logits into a mask on the scan's grid, one block at a time."""
