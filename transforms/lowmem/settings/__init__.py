"""Declare, parse and merge settings."""
