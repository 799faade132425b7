"""Preprocessing, one region at a time. Run, validation and training all use `ModelInput`."""
