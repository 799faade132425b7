"""Load models and pipelines from their files, and read, write and download weights."""
