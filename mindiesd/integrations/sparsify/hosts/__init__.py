"""The ways into attention, one file each. No library is imported before its user has imported it."""
