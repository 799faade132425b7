"""Segment one object with SAM 2, from clicks or a box. `run.py` has the steps in order."""
