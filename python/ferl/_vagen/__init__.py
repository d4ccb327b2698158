"""VAGEN's two environment interfaces as ferl environments, and two games written for them."""
