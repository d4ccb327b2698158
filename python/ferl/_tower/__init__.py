"""The vision tower and its projector: transformers' own modules, on ferl's parameters.

The planner gets a tower's `description`, and a worker runs its `runtime`. Importing the package
itself loads nothing.
"""
