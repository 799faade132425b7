"""Train: cases, patches, the loop, validation and publishing."""
