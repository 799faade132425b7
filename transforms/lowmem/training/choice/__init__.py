"""The settings that are left to Train: what the data is like, and what follows from that and the machine."""
