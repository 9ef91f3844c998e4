"""The control plane: it starts, watches and replaces routers and stages through Ray."""
