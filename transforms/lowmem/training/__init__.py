"""Run a training job from its cases to its published weights."""
