"""Bring warnings to the person at 3D Slicer, whose MONAILabel module shows none of those in a reply.

The only text of the server's that it puts in a dialog unasked is the body of a failed request. So a request of Slicer's
is refused once with the warnings, at a point where that loses nothing. Other clients get the replies as they are.
"""
