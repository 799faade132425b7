"""Turn a cached scan into a network's input, one region at a time, for Run and Train alike."""
