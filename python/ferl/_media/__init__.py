"""From the bytes of an image or a video to what a model's tower reads.

`images` needs only Pillow, so plug-in processes use it too. `processor` wraps the model's own
processor from transformers. Importing the package itself loads nothing.
"""
