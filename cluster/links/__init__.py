"""Authenticated ZeroMQ links, and the loops at both ends of a pipeline."""
