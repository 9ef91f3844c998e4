from scripted import _smollm_gateway, serve, served  # noqa: F401
