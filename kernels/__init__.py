"""Number formats, the op program and the back ends that run it."""
