"""Labelled CT phantoms, and the demo that uses them."""
