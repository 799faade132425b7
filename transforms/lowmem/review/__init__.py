"""Show a scan and its mask slice by slice, and check a mask before it becomes a label. The app has the page."""
