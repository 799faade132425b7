"""Where work and data are kept, and how much memory they take."""
