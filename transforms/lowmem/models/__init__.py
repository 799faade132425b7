"""Models as data: settings, model files, networks and weights."""
