"""Copying records between a store and a team's server."""
