"""Choose the settings that are left to Train from the data and the machine."""
