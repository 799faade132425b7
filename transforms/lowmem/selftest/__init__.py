"""Try Run and Train on this machine, for `lowmem selftest`."""
