"""Other programs, each given the same work in a process of its own. Only `launch` may import `lowmem`."""
