"""Build torch networks, and make them leaner and faster without changing their weights."""
