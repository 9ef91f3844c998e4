from real_server import real_server  # noqa: F401
from scripted import _smollm_gateway, serve, served  # noqa: F401
