"""Format lists for messages."""

from collections.abc import Collection


def list_text(items: Collection[str], most: int = 12) -> str:
    """Join the first `most` items with commas, and say how many more there are."""
    return ", ".join(list(items)[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")
