"""Run other programs on the same work, each in a process of its own. Only `launch` may import `lowmem`."""
