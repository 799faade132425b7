"""Run a model or a pipeline on a scan."""
