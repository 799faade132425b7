"""Run: windows, blending, and restoring to the scan's grid, all streamed."""
