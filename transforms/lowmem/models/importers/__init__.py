"""Read the models of other programs as settings and weights files. Each module has a function `find`."""
