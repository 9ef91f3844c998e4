"""Everything that spans processes: gateways, routers and the controller."""
