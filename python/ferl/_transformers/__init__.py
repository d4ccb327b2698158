"""The backbone for every decoder that ferl has no native family for: transformers' own modules.

The planner gets a model's `description`, and `check` compares a shrunken copy of it with
transformers. A worker runs the `network`. Importing the package itself loads nothing.
"""
