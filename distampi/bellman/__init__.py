"""Backups, policies and rollouts."""
