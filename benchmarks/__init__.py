"""Memory, time and agreement beside the stock radiology app. docs/benchmarks.md has the figures."""
