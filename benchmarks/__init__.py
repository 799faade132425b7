"""Measure memory, time and accuracy beside the stock radiology app. docs/benchmarks.md has the figures."""
