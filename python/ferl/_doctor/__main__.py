from .probe import answer

answer()
