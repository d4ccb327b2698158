"""Games on a grid, which rows can name without any code."""
