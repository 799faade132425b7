"""Provide what the routes, the tasks and the datastore all need."""
