"""The interactive view. Python lays out and draws every level, and the scripts here nest them."""
