"""Read a cache entry whole."""


def read_whole(entry):
    return entry.read(tuple(map(range, entry.geometry.shape)))
