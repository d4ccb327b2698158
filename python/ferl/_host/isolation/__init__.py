"""Lets many calls share a process, while each behaves as if it had one to itself."""
