"""Pipeline stages for an unchanged module.

Every stage runs the model's own forward. It skips the units of earlier stages, taking over their *effects*, and ends at
the first unit of a later one. A tensor among those effects travels only if the stage uses its values.
"""
