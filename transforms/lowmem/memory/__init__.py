"""Budgets, estimates and plans; where work and data are kept; and what happens when memory runs out."""
