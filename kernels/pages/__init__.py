"""KV pages: their byte layouts, encoders and planner."""
