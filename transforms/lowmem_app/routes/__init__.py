"""Wrap and replace MONAI Label's HTTP routes. It has no hooks for this, which is why its version is pinned."""
