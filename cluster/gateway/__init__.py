"""The faces clients talk to. Text stops here; only tokens go further."""
