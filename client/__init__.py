"""The Shardline SDK."""
