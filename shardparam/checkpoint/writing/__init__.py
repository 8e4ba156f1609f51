"""From variables to files.

In a `save`, each rank writes its `Shard` into a hidden folder, which rank 0's `Staging` makes and commits. A
`BackgroundSave` does the same in threads.
"""
