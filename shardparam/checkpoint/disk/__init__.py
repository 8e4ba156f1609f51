"""Holding, locking and replacing files, on any file system. Every call that only some systems have is in `system`."""
