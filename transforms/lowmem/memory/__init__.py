"""Estimate and plan a job's memory within a budget, and fall back or spill to disk when memory runs out."""
